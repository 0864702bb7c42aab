"""A step in an environment: play episodes, then learn from every turn."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opd_jax import sharding
from opd_jax.evaluation import games
from opd_jax.models.decoder import Decoder
from opd_jax.sampling import episodes
from opd_jax.setup.task import Setup
from opd_jax.step import program, roles, turns, writing
from opd_jax.step.optimizer import TrainState
from opd_jax.text.masks import TokenTables
from opd_jax.training.compiling import Learner, compile_checked
from opd_jax.types import Rollout


class AgentStep:
    """It keeps no state between steps: a step's games and randomness follow from its number."""

    def __init__(
        self, setup: Setup, state: TrainState, teacher: roles.Frozen, tables: TokenTables
    ) -> None:
        settings, pair, mesh = setup.settings, setup.pair, setup.mesh
        self._setup, limit = setup, settings.data.max_prompt_tokens
        self._writer = turns.TurnWriter(
            settings, settings.rollout, limit, mesh, setup.dtype, settings.precision.int8_cache
        )
        self._learner = Learner(setup)
        # The longest prompts now, so that a lack of memory shows before any episode is played.
        self._learner.prepare(state, teacher, tables, *self._batch([], 0, 0.0, (), limit)[:2])
        largest = self._writer.largest_arguments()
        compile_checked(setup, self._writer.jitted, state.student, tables, *largest)
        self._player = episodes.Player(
            games.open_pool(settings.environment),
            pair.student.chat,
            pair.teacher.chat,
            settings.environment.max_turns,
            limit,
        )

    def play(
        self, student: Decoder, tables: TokenTables, step: int, task_step: int
    ) -> episodes.Played:
        rollout = self._setup.settings.rollout
        seeds = self._setup.training_seeds(task_step, rollout.prompts, rollout.group_size)
        return self._player.play(seeds, self._writer.for_step(student, tables, step))

    def learn(
        self,
        state: TrainState,
        teacher: roles.Frozen,
        tables: TokenTables,
        moves: list[episodes.Move],
        step: int,
        rate: float,
        advantages: Sequence[float] = (),
    ) -> tuple[TrainState, program.StepOutputs]:
        """The outputs are on the host, with a row for each move. So has `advantages`."""
        *batch, places = self._batch(moves, step, rate, advantages)
        state, outputs = self._learner(state, teacher, tables, *batch)
        return state, turns.real_rows(jax.device_get(outputs), places)

    def rewards(self, played: episodes.Played) -> np.ndarray | None:
        """[games, episodes]: the scores, if the objective uses them. A lost episode has NaN."""
        settings = self._setup.settings
        if not writing.has_rewards(settings):
            return None
        scores = [np.nan if e.latest.failure else e.latest.score for e in played.episodes]
        return np.reshape(scores, (-1, settings.rollout.group_size))

    def close(self) -> None:
        self._player.pool.close()

    def _batch(
        self,
        moves: list[episodes.Move],
        step: int,
        rate: float,
        advantages: Sequence[float] = (),
        longest: int = 0,
    ) -> tuple[program.StepInputs, Rollout, np.ndarray]:
        settings = self._setup.settings
        prompts, rollout, places = turns.as_rows(moves, settings, longest, advantages)
        numbers: Any = np.int32(settings.seed), np.int32(step), np.float32(rate)
        return (
            sharding.replicate(program.StepInputs(prompts, *numbers), self._setup.mesh),
            rollout,
            places,
        )

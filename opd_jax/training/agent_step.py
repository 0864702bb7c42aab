"""A step in an environment: play episodes, then learn from every turn."""

import logging
from typing import Any, NamedTuple

import jax
import numpy as np

from opd_jax.evaluation import games
from opd_jax.models.decoder import Decoder
from opd_jax.rollout import episodes
from opd_jax.step import program, turns
from opd_jax.step.optimizer import TrainState
from opd_jax.text.masks import TokenTables
from opd_jax.training.compiling import compile_checked, replicate
from opd_jax.training.preparation import Setup

_log = logging.getLogger(__name__)


class _Batch(NamedTuple):
    arguments: tuple[Any, ...]
    places: np.ndarray


class AgentStep:
    """It keeps no state between steps: a step's games and randomness follow from its number."""

    def __init__(
        self, setup: Setup, state: TrainState, teacher: Decoder, tables: TokenTables
    ) -> None:
        settings, pair, mesh = setup.settings, setup.pair, setup.mesh
        self._setup, limit = setup, settings.data.max_prompt_tokens
        self._writer = turns.TurnWriter(settings, settings.rollout, limit, mesh, setup.dtype)
        self._learn = program.jit_step(
            settings, pair.student.architecture, mesh, setup.dtype, program.learn
        )
        self._compiled: dict[tuple[int, ...], Any] = {}
        # The longest prompts now, so that a lack of memory shows before any episode is played.
        self._program(state, teacher, tables, *self._batch([], 0, 0.0, limit).arguments)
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
        settings = self._setup.settings
        seeds = episodes.training_seeds(
            settings.seed, task_step, settings.rollout.prompts, settings.rollout.group_size
        )
        return self._player.play(seeds, self._writer.for_step(student, tables, step))

    def learn(
        self,
        state: TrainState,
        teacher: Decoder,
        tables: TokenTables,
        moves: list[episodes.Move],
        step: int,
        rate: float,
    ) -> tuple[TrainState, program.StepOutputs]:
        """The outputs are on the host, with a row for each move."""
        batch = self._batch(moves, step, rate)
        arguments = state, teacher, tables, *batch.arguments
        state, outputs = self._program(*arguments)(*arguments)
        return state, turns.real_rows(jax.device_get(outputs), batch.places)

    def close(self) -> None:
        self._player.pool.close()

    def _batch(
        self, moves: list[episodes.Move], step: int, rate: float, longest: int = 0
    ) -> _Batch:
        settings, aligner = self._setup.settings, self._setup.pair.aligner
        prompts, rollout, places = turns.as_rows(moves, settings, longest)
        numbers: Any = np.int32(settings.seed), np.int32(step), np.float32(rate)
        alignment = aligner and aligner(np.asarray(rollout.ids_PGT), np.asarray(rollout.lengths_PG))
        arguments = program.StepInputs(prompts, *numbers), rollout, alignment
        return _Batch(replicate(arguments, self._setup.mesh), places)

    def _program(self, *arguments: Any) -> Any:
        inputs, _, alignment = arguments[-3:]
        lengths = (inputs.prompts.student.ids_PS.shape[1],)
        lengths += alignment.teacher_ids_U.shape[-1:] if alignment else ()
        if lengths not in self._compiled:
            if self._compiled:
                _log.info("Compiling the update again, for prompts of %d tokens.", lengths[0])
            self._compiled[lengths] = compile_checked(self._setup, self._learn, *arguments)
        return self._compiled[lengths]

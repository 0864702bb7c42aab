"""Turns come in any number and length. This fits them to a few shapes, so little is compiled."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem
from opd_jax.data.prompt_set import pad
from opd_jax.models.decoder import Decoder
from opd_jax.sampling.episodes import Move, Write
from opd_jax.step import program, shared_prompts, writing
from opd_jax.text.masks import TokenTables
from opd_jax.types import PromptPair, Rollout, Sampled

# A smaller shape than these saves less than it costs to compile.
_SHORTEST_PROMPTS, _FEWEST_EPISODES = 256, 4


def prompt_length(longest: int, cap: int) -> int:
    """The cap, or a half or a quarter of it."""
    return next((n for n in (cap // 4, cap // 2) if n >= max(longest, _SHORTEST_PROMPTS)), cap)


def episode_count(running: int, episodes: int) -> int:
    """All, or a quarter of them."""
    return episodes // 4 if episodes // 4 >= max(running, _FEWEST_EPISODES) else episodes


class TurnWriter:
    """Samples the next turn of all running episodes at once."""

    def __init__(
        self,
        settings: schema.Settings,
        sampling: schema.Sampling,
        max_prompt_tokens: int,
        mesh: Mesh,
        dtype: jnp.dtype,
        int8_cache: bool = False,
    ) -> None:
        self._seed, self._episodes, self._cap = settings.seed, sampling.rows, max_prompt_tokens
        self._mesh, self._games = mesh, sampling.prompts
        with jax.set_mesh(mesh):
            self._shares = shared_prompts.is_on(settings) and sampling.group_size > 1
        write = functools.partial(
            program.write_turn,
            settings=settings,
            sampling=sampling,
            dtype=dtype,
            int8_cache=int8_cache,
        )
        self.jitted = program.jit_replicated(write, mesh)

    def arguments(self, examples: Mapping[int, Example], step: int, turn: int) -> tuple[Any, ...]:
        """Those of `program.write_turn` that follow the model's."""
        prompts = [example.student_ids for example in examples.values()]
        spare = episode_count(len(prompts), self._episodes) - len(prompts)
        length = prompt_length(max(map(len, prompts)), self._cap)
        episodes_P = np.array([*examples, *[-1] * spare], np.int32)
        key_path = np.array([self._seed, step, turn], np.int32)
        distinct = {p: index for index, p in enumerate(dict.fromkeys(map(tuple, prompts)))}
        # As at the first turn, where a game's episodes all see the same.
        if self._shares and len(distinct) <= self._games and len(episodes_P) == self._episodes:
            copies_P = np.array([distinct[tuple(p)] for p in prompts] + [0] * spare, np.int32)
            few = [*distinct, *[(0,)] * (self._games - len(distinct))]
            return pad(few, length), episodes_P, key_path, copies_P
        return pad(prompts + [(0,)] * spare, length), episodes_P, key_path

    def largest_arguments(self) -> tuple[Any, ...]:
        empty, episodes = Problem.from_text(""), range(self._episodes)
        return self.arguments({n: Example(empty, (n,) * self._cap, ()) for n in episodes}, 1, 0)

    def for_step(self, student: Decoder, tables: TokenTables, step: int) -> Write:
        """Step 0 is evaluation's."""

        def write(examples: Mapping[int, Example], turn: int) -> Sampled:
            with jax.set_mesh(self._mesh):
                arguments = self.arguments(examples, step, turn)
                return jax.device_get(self.jitted(student, tables, *arguments))

        return functools.partial(hosts.interruptible, write)


def as_rows(
    moves: Sequence[Move],
    settings: schema.Settings,
    longest: int = 0,
    advantages: Sequence[float] = (),
) -> tuple[PromptPair, Rollout, np.ndarray]:
    """The arrays for `update_on_turns`, and the row of each move. The updates share them evenly."""
    rows, updates = settings.most_rows, settings.train.updates_per_rollout
    shares = np.array_split(np.arange(len(moves)), updates)
    places = np.concatenate(
        [
            update * rows // updates + _by_prompt([moves[index] for index in share])
            for update, share in enumerate(shares)
        ]
    )
    shape = rows, 1, settings.rollout.max_new_tokens
    ids_PGT, lengths_PG = np.zeros(shape, np.int32), np.zeros(shape[:2], np.int32)
    logprobs_PGT, entropy_PGT = np.zeros((2, *shape), np.float32)
    truncated_PG = np.zeros(shape[:2], bool)
    ours: list[Sequence[int]] = [(0,)] * rows
    theirs = list(ours)
    for row, move in zip(places, moves, strict=True):
        real = row, 0, slice(len(move.ids_T))
        ids_PGT[real], logprobs_PGT[real] = move.ids_T, move.logprobs_T
        entropy_PGT[real] = move.entropy_T
        lengths_PG[row], truncated_PG[row] = len(move.ids_T), move.truncated
        ours[row], theirs[row] = move.example.student_ids, move.example.teacher_ids
    length = prompt_length(max(longest, *map(len, ours + theirs)), settings.data.max_prompt_tokens)
    advantages_PG = None
    if writing.has_rewards(settings):
        advantages_PG = np.zeros(shape[:2], np.float32)
        advantages_PG[places, 0] = advantages
    rollout = Rollout(ids_PGT, lengths_PG, truncated_PG, logprobs_PGT, entropy_PGT)  # type: ignore[arg-type]
    rollout = rollout.with_advantages(advantages_PG)
    return PromptPair(pad(ours, length), pad(theirs, length)), rollout, places


def _by_prompt(moves: Sequence[Move]) -> np.ndarray:
    """Each move's place, with equal prompts side by side. The others fill whole micro-batches."""
    groups = collections.defaultdict(list)
    for index, move in enumerate(moves):
        groups[tuple(move.example.student_ids), tuple(move.example.teacher_ids)].append(index)
    order = [index for group in sorted(groups.values(), key=len) for index in group]
    return np.argsort(order)


def real_rows(outputs: program.StepOutputs, places: np.ndarray) -> program.StepOutputs:
    """Outputs on the host, without the rows of padding."""
    by_row = jax.tree.map(lambda x_P: x_P[places], outputs._replace(updates=None, signals=None))  # type: ignore[arg-type]
    return by_row._replace(updates=outputs.updates, signals=outputs.signals)

"""The student plays episodes in an environment, and each of its turns is a row."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opd_jax.environments import EnvironmentPool
from opd_jax.sampling import playing
from opd_jax.sampling.generator import fitted_width
from opd_jax.sampling.playing import Move, Played
from opd_jax.sources import rewarded
from opd_jax.sources.base import Collected, Models, Sampler, Source
from opd_jax.types import Batch


class Episodes(Source):
    writer, description = "student", "the student's responses"

    def samplers(self) -> list[Sampler]:
        return [
            Sampler("student", playing.of_turn(self.sampling, self.sampling.rows), self.widths[0])
        ]

    def largest_shape(self) -> tuple[int, int, tuple[int, int]]:
        return self.spec.updates * self._rows_per_update, 1, self.widths

    def collect(self, models: Models, drawn: Sequence[int]) -> Collected:
        chats = models.pair.student.chat, models.pair.teacher.chat
        player = playing.Player(self._pool, *chats, self.environment.max_turns, self.widths[0])
        played = player.play(drawn, models.student, self.sampling)
        (batch, places_R), metrics = self._batch(played.moves), _metrics(played)
        if self.spec.objective.needs_rewards:
            scores = [np.nan if e.latest.failure else e.latest.score for e in played.episodes]
            extras, of_rewards = rewarded.compare(scores, self.sampling.group_size)
            turns = [len(episode.moves) for episode in played.episodes]
            for name, by_episode in extras.items():
                batch.rows.extras[name][places_R] = by_episode.repeat(turns)
            metrics |= of_rewards
        examples = [move.example for move in played.moves]
        times = {"perf/environment_wait": played.waited_seconds}
        return Collected(batch, places_R, examples, played.decoded, _notes(played), metrics, times)

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.close()

    @functools.cached_property
    def _pool(self) -> EnvironmentPool:
        return playing.open_pool(self.environment, self.environment.options)

    @property
    def _rows_per_update(self) -> int:
        return math.ceil(self.sampling.rows * self.environment.max_turns / self.spec.updates)

    def _batch(self, moves: Sequence[Move]) -> tuple[Batch, np.ndarray]:
        """Returns the batch and the row of each move. The updates share the moves evenly."""
        longest = max((max(move.example.lengths) for move in moves), default=0)
        width, updates = fitted_width(longest, self.widths[0]), self.spec.updates
        empty = dataclasses.replace(self, aligner=None).empty_batch(
            updates * self._rows_per_update, 1, (width, width)
        )
        prompts: Any = empty.prompts
        rows: Any = empty.rows
        shares = np.array_split(np.arange(len(moves)), updates)
        places_R = np.concatenate(
            [n * self._rows_per_update + np.arange(len(own)) for n, own in enumerate(shares)]
        )
        first: dict[object, int] = {}
        for row, move in zip(places_R, moves, strict=True):
            # Equal prompts, as at a game's first turn, are computed once.
            rows.prompt_R[row] = first.setdefault(
                (move.example.student_ids, move.example.teacher_ids), row
            )
            real = row, slice(len(move.ids_T))
            rows.ids_RT[real], rows.logprobs_RT[real] = move.ids_T, move.logprobs_T
            rows.entropy_RT[real] = move.entropy_T
            rows.lengths_R[row], rows.truncated_R[row] = len(move.ids_T), move.truncated
            for own, ids in zip(
                prompts, (move.example.student_ids, move.example.teacher_ids), strict=True
            ):
                own.ids_PS[row, : len(ids)], own.lengths_P[row] = ids, len(ids)
        return Batch(prompts, self.aligned(rows)), places_R


def _metrics(played: Played) -> dict[str, float]:
    outcomes, moves = [episode.outcome() for episode in played.episodes], played.moves
    metrics: dict[str, Any] = {
        name: np.mean([outcome[name] for outcome in outcomes])
        for name in ("success", "score", "turns")
    }
    turns = len(moves) or math.nan
    metrics |= playing.losses(outcomes)
    metrics["invalid_actions"] = sum(not move.answer.valid for move in moves) / turns
    metrics["shortened_prompts"] = sum(move.dropped_history > 0 for move in moves) / turns
    return {f"episodes/{name}": float(value) for name, value in metrics.items()}


def _notes(played: Played) -> list[dict[str, Any]]:
    return [
        {"episode": number, "turn": turn, "seed": episode.seed}
        | {key: getattr(move.answer, key) for key in ("action", "observation", "valid", "failure")}
        | {"success": episode.latest.success, "score": episode.latest.score}
        for number, episode in enumerate(played.episodes)
        for turn, move in enumerate(episode.moves)
    ]

"""The order of a data set that is small enough to tokenise at the start."""

import logging
from collections.abc import Sequence

import numpy as np

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data import examples as tokenised
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem
from opd_jax.errors import UserError
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)


class EagerOrder:
    def __init__(
        self,
        problems: Sequence[Problem],
        student: ChatFormat,
        teacher: ChatFormat,
        settings: schema.Settings,
        is_candidate_N: np.ndarray,
    ) -> None:
        self._seed = settings.seed
        self._examples = tokenised.tokenise(
            list(problems), student, teacher, hosts.Channel("prompts")
        )
        limits = tokenised.Limits.of(settings.data.max_prompt_tokens, student, teacher)
        rows = _within_limits(self._examples, limits)
        self.skipped = len(problems) - len(rows)
        self.longest = (
            max(len(self._examples[row].student_ids) for row in rows),
            max(len(self._examples[row].teacher_ids) for row in rows),
        )
        distinct = np.array([*{self._examples[row].student_ids: row for row in rows}.values()])
        if settings.holdout >= len(distinct):
            raise tokenised.nothing_to_train_on(settings.holdout, len(distinct))
        shuffled = tokenised.holdout_candidates(self._seed, distinct, is_candidate_N)
        self.heldout_rows = shuffled[: settings.holdout]
        self.heldout = [self._examples[row] for row in self.heldout_rows]
        # A repeated prompt is never in both.
        held = {example.student_ids for example in self.heldout}
        self.train_on(np.array([r for r in rows if self._examples[r].student_ids not in held]))
        self.copies = len(rows) - len(self.rows) - len(self.heldout)

    def train_on(self, rows: np.ndarray) -> None:
        self.rows, self.training = rows, [self._examples[row] for row in rows]

    def usable(self, rows: np.ndarray) -> np.ndarray:
        return rows  # It has no others.

    def at(self, places: range) -> list[Example]:
        size = len(self.training)
        return [
            self.training[tokenised.epoch_order(self._seed, place // size, size)[place % size]]
            for place in places
        ]

    def digest(self) -> str:
        return tokenised.digest(self.training)


def _within_limits(examples: list[Example], limits: tokenised.Limits) -> list[int]:
    kept = [row for row, example in enumerate(examples) if example.fits(limits)]
    if not kept:
        raise UserError(
            f"Every prompt is longer than {limits.name}: the shortest has "
            f"{min(max(example.lengths) for example in examples)} tokens. {limits.fix}"
        )
    if skipped := len(examples) - len(kept):
        _log.warning(
            "Skipped %d of %d prompts that are longer than %s.", skipped, len(examples), limits.name
        )
    return kept

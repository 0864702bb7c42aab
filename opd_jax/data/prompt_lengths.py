"""Knows which of a large table's prompts fit the limit, and tokenises few of them to find out."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from opd_jax.config import templates
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem
from opd_jax.data.problem_table import ProblemTable

Tokenise = Callable[[Sequence[Problem]], list[Example]]

# The largest prompts are tokenised at the start, so that outliers do not set the padding.
_LARGEST_PROMPTS, _LARGEST_BYTES = 1024, 2**20
# Tokens that a prompt's edges may gain: a leading space, or a template's merge that is undone.
_EDGE_TOKENS = 4


class PromptLengths:
    """A token covers at least one byte, so a prompt's size bounds its length."""

    def __init__(
        self, table: ProblemTable, tokenise: Tokenise, limit: int, teacher_template: str = ""
    ) -> None:
        self._table, self._tokenise, self._limits_2 = table, tokenise, np.array([limit, limit])
        sizes_N = np.asarray(table.prompt_bytes).astype(np.int64)
        frame = Problem.from_text("?").with_template(table.template)
        # A template may write the problem, or a column, more than once.
        places = collections.Counter(templates.places(table.template))
        copies = max(1, sum(places[name] for name in templates.PROBLEM), *places.values())
        if table.privileged_bytes:
            frame = dataclasses.replace(frame, privileged="?")
        # For the student and the teacher.
        self._bounds_N2 = sizes_N[:, None] * copies + tokenise([frame])[0].lengths + _EDGE_TOKENS
        if teacher_template:
            places = collections.Counter(templates.places(teacher_template))
            repeats = sum(places[name] for name in templates.PROBLEM) - 1
            hints = sum(places[name] for name in templates.names(teacher_template)) - repeats - 1
            hint_sizes_N = np.asarray(table.privileged_bytes or [0]).astype(np.int64)
            added_N = sizes_N * copies * repeats + hint_sizes_N * hints
            self._bounds_N2[:, 1] += added_N + _EDGE_TOKENS * (repeats + hints)
            sizes_N = sizes_N + added_N
        self._bounds_N2[np.asarray(table.with_kwargs, np.int64)] = limit + 1
        self._measured_N = np.zeros(len(table), bool)

        largest = np.argsort(-sizes_N, kind="stable")[:_LARGEST_PROMPTS]
        largest = largest[np.cumsum(sizes_N[largest]) - sizes_N[largest] < _LARGEST_BYTES]
        expected = self._bounds_N2[largest]
        self._measure(largest)
        if (self._bounds_N2[largest] > expected).any():
            # This tokenizer or chat template adds text of its own, so sizes prove nothing.
            self._bounds_N2[~self._measured_N] = limit + 1

    def narrow(self, student: int, teacher: int) -> bool:
        """Lowers the two models' limits if that rules out a further prompt, and says if it does."""
        limits_2 = np.array([student, teacher])
        if (limits_2 == self._limits_2).all():
            return False
        doubtful = np.flatnonzero((self._bounds_N2 > limits_2).any(1) & ~self._measured_N)
        for start in range(0, len(doubtful), _LARGEST_PROMPTS):
            self._measure(doubtful[start : start + _LARGEST_PROMPTS])
        if is_narrower := ((self._bounds_N2 > limits_2).any(1) & ~self._over(slice(None))).any():
            self._limits_2 = limits_2
        return bool(is_narrower)

    def fit(self, rows: np.ndarray) -> np.ndarray:
        """Whether each row is within the limit for both models."""
        self._measure(rows[~self._measured_N[rows] & self._over(rows)])
        return ~self._over(rows)

    def too_long(self) -> int:
        """How many prompts have been found to be over the limit."""
        return int(self._over(np.flatnonzero(self._measured_N)).sum())

    def longest(self) -> tuple[int, int]:
        """Lengths that no prompt within the limit exceeds."""
        possible_N = ~self._measured_N | ~self._over(slice(None))
        student, teacher = self._bounds_N2[possible_N].max(0, initial=0).clip(max=self._limits_2)
        return int(student), int(teacher)

    def _over(self, rows: np.ndarray | slice) -> np.ndarray:
        return (self._bounds_N2[rows] > self._limits_2).max(1)

    def _measure(self, rows: np.ndarray) -> None:
        if len(rows):
            examples = self._tokenise([self._table[row] for row in rows])
            self._bounds_N2[rows] = [example.lengths for example in examples]
            self._measured_N[rows] = True

"""One task's logged steps, read in ways that a few odd batches do not sway."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from opd_jax.diagnostics import limits

Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Series:
    """A metric's values in order. With too few, its levels are NaN and every comparison fails."""

    values: Sequence[float]

    @classmethod
    def of(cls, rows: Sequence[Row], name: str) -> "Series":
        return cls([row[name] for row in rows if row.get(name) is not None])

    @property
    def is_known(self) -> bool:
        return len(self.values) >= limits.START_STEPS + limits.RECENT_STEPS

    @property
    def start(self) -> float:
        return self._median(self.values[: limits.START_STEPS])

    @property
    def now(self) -> float:
        return self._median(self.values[-limits.RECENT_STEPS :])

    @property
    def highest(self) -> float:
        return max(self._earlier_levels())

    @property
    def lowest(self) -> float:
        return min(self._earlier_levels())

    def stays_above(self, level: float) -> bool:
        return self._holds([value > level for value in self.values[-limits.RECENT_STEPS :]])

    def stays_below(self, level: float) -> bool:
        return self._holds([value < level for value in self.values[-limits.RECENT_STEPS :]])

    def _holds(self, by_step: Sequence[bool]) -> bool:
        return self.is_known and sum(by_step) >= limits.AGREEING_STEPS

    def _earlier_levels(self) -> list[float]:
        size = limits.RECENT_STEPS
        firsts = range(limits.START_STEPS, len(self.values) - 2 * size + 1, size)
        return [self.start, *(self._median(self.values[first : first + size]) for first in firsts)]

    def _median(self, values: Sequence[float]) -> float:
        return statistics.median(values) if self.is_known else math.nan


def ratio(rows: Sequence[Row], numerator: str, denominator: str) -> Series:
    both = (row for row in rows if row.get(numerator) is not None and row.get(denominator))
    return Series([row[numerator] / row[denominator] for row in both])


def steps_of(history: Sequence[Row], task: str) -> list[Row]:
    """The rows that trained `task`. Of a mixture of writers, only the student's are comparable."""
    # A row has its task's metrics under their plain names too.
    mark = f"train/{task}/loss" if task else "train/loss"
    return [row for row in history if mark in row and row.get("rollout/by_student", 1) == 1]

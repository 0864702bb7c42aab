"""Which task each step trains on."""

import heapq
from collections.abc import Mapping
from fractions import Fraction


class Rotation:
    """Tasks take turns in proportion to their weights, spread evenly and with no randomness.

    Equal weights give round-robin, in the order of the names.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._gaps = {name: 1 / Fraction(str(weight)) for name, weight in weights.items()}
        self._due = sorted((gap / 2, name, 1) for name, gap in self._gaps.items())
        self._past: list[tuple[str, int]] = []

    def at(self, step: int) -> tuple[str, int]:
        """The task of `step`, and how many steps it has had with this one. Both count from 1."""
        while len(self._past) < step:
            time, name, count = self._due[0]
            heapq.heapreplace(self._due, (time + self._gaps[name], name, count + 1))
            self._past.append((name, count))
        return self._past[step - 1]

"""Every host has every response, and grades its share of them."""

import dataclasses
from collections.abc import Mapping, Sequence

from opd_jax import hosts
from opd_jax.grading import Attempt, Grade, GraderPool

Grades = dict[tuple[int, ...], Grade]


class SharedGrades:
    """Starts grading at once, in the background."""

    def __init__(
        self, graders: GraderPool, attempts: Sequence[Attempt], channel: hosts.Channel
    ) -> None:
        self._own, self._channel = graders.submit(channel.share(attempts)), channel

    def check(self) -> None:
        """Raises what has gone wrong so far."""
        if self._own.done():
            self._own.result()

    def result(self) -> list[Grade]:
        """All the grades, in order. Every host must ask for them."""
        own = [dataclasses.astuple(grade) for grade in self._own.result()]
        return [Grade(*grade) for grade in hosts.interleave(self._channel.all_gather(own))]


def by_key(
    graders: GraderPool, attempts: Mapping[tuple[int, ...], Attempt], channel: hosts.Channel
) -> Grades:
    """Waits for the grades."""
    grades = SharedGrades(graders, list(attempts.values()), channel).result()
    return dict(zip(attempts, grades, strict=True))

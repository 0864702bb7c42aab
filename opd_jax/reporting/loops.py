"""Finds where a response goes round in circles."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opd_jax.reporting.rollouts import Response

SHORTEST = 16


class Loop(NamedTuple):
    response: Response
    start: int
    stop: int


def longest(responses: Iterable[Response]) -> Loop | None:
    loops = (Loop(r, loop.start, loop.stop) for r in responses for loop in positions(r.ids))
    return max(loops, key=lambda loop: loop.stop - loop.start, default=None)


def positions(ids: Sequence[int]) -> Iterator[range]:
    """Stretches of 3-grams seen before that also repeat themselves, unlike a restated equation."""
    first_seen: dict[tuple[int, ...], int] = {}
    trigrams = enumerate(zip(ids, ids[1:], ids[2:], strict=False), 2)
    for is_repeat, group in itertools.groupby(
        trigrams, lambda item: first_seen.setdefault(item[1], item[0]) < item[0]
    ):
        stretch = list(group)
        if is_repeat and len(stretch) >= max(SHORTEST, 2 * len({gram for _, gram in stretch})):
            yield range(stretch[0][0], stretch[-1][0] + 1)

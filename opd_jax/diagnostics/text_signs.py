"""Finds two signs of trouble in a response itself: few hedging words, and loops."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

# When these vanish from a model's reasoning, it has stopped checking itself.
_HEDGES = (
    *("wait", "hmm", "perhaps", "maybe", "actually"),
    *("alternatively", "seems", "might", "likely", "check"),
)
_WHOLE_WORD = re.compile(rf"\b(?:{'|'.join(_HEDGES)})\b", re.IGNORECASE)
SHORTEST_LOOP = 16


def hedges_per_thousand_tokens(texts: Iterable[str], tokens: int) -> float:
    """Counts in the text, since a word can be any number of tokens."""
    return 1000 * sum(len(_WHOLE_WORD.findall(text)) for text in texts) / tokens


def loops(ids: Sequence[int]) -> Iterator[range]:
    """Yields stretches of known 3-grams that also repeat themselves, unlike a restated equation."""
    first_seen: dict[tuple[int, ...], int] = {}
    trigrams = enumerate(zip(ids, ids[1:], ids[2:], strict=False), 2)
    for is_repeat, group in itertools.groupby(
        trigrams, lambda item: first_seen.setdefault(item[1], item[0]) < item[0]
    ):
        stretch = list(group)
        if is_repeat and len(stretch) >= max(SHORTEST_LOOP, 2 * len({gram for _, gram in stretch})):
            yield range(stretch[0][0], stretch[-1][0] + 1)

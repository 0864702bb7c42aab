"""How much of a response repeats itself. Loops lower the KL too, so watch the two together."""

from collections.abc import Sequence


def repeated_tokens(ids: Sequence[int]) -> int:
    """How many tokens end a 3-gram that occurred earlier in the response."""
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return len(trigrams) - len(set(trigrams))

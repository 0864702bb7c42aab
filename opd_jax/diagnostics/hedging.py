"""Hedging words. When they vanish from a model's reasoning, it has stopped checking itself."""

import re
from collections.abc import Iterable

WORDS = (
    *("wait", "hmm", "perhaps", "maybe", "actually"),
    *("alternatively", "seems", "might", "likely", "check"),
)
_WHOLE_WORD = re.compile(rf"\b(?:{'|'.join(WORDS)})\b", re.IGNORECASE)


def per_thousand_tokens(texts: Iterable[str], tokens: int) -> float:
    """From the text, since a word can be any number of tokens."""
    return 1000 * sum(len(_WHOLE_WORD.findall(text)) for text in texts) / tokens

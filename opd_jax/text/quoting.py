"""A prompt can quote a response, which must not open or end a turn of the chat."""

import re
from collections.abc import Iterable
from typing import Any


class Quoter:
    """Removes the special tokens of these tokenizers from a text."""

    def __init__(self, tokenizers: Iterable[Any]) -> None:
        added = [token for each in tokenizers for token in each.added_tokens_decoder.values()]
        # Some tokenizers call the markers of reasoning special, and prompts ask for those.
        texts = {token.content for token in added if token.special} - {"<think>", "</think>"}
        self._special_tokens = re.compile("|".join(map(re.escape, sorted(texts))))

    def __call__(self, text: str) -> str:
        while (plain := self._special_tokens.sub("", text)) != text:
            text = plain
        return text

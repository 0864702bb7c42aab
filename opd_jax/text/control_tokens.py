"""Keeps a control token that is part of someone's text, such as `<|im_end|>`, from acting as one.

`quoted` puts a mark inside each, which survives the chat template. `ids` then spells the marked
ones with ordinary tokens.
"""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

# Unicode reserves this character for a program's own use.
_MARK = "\ufdd0"
# R1's tokenizers do not call the tokens of their roles special.
_BARRED = re.compile(r"<[|\uff5c].*[|\uff5c]>")
# Some tokenizers call these markers special, and prompts ask for them.
_ASKED_FOR = re.compile(r"think|thought|reason|answer|solution|^</?tool_", re.IGNORECASE)
_WRITTEN_IN_A_REPLY = re.compile(r"call|tool.sep|python_tag|channel", re.IGNORECASE)


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._added = tokenizer, dict(tokenizer.added_tokens_decoder)
        texts = [
            text
            for token in self._added.values()
            if len(text := token.content) > 1 and (token.special or _BARRED.fullmatch(text))
            if not _ASKED_FOR.search(text)
        ]
        self.pattern = _any_of(texts)
        self._in_a_reply = _any_of(text for text in texts if not _WRITTEN_IN_A_REPLY.search(text))
        self._marked = _any_of(map(_mark, texts))

    def quoted(self, value: Any, is_reply: bool = False) -> Any:
        """Marks the control tokens in a text, or in all the texts of a list or a dictionary."""
        if isinstance(value, str):
            pattern = self._in_a_reply if is_reply else self.pattern
            return pattern.sub(lambda token: _mark(token[0]), value)
        if isinstance(value, dict):
            return {self.quoted(k): self.quoted(inner, is_reply) for k, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.quoted(item, is_reply) for item in value]
        return value

    def unquoted(self, text: str) -> str:
        return self._marked.sub(lambda token: token[0].replace(_MARK, ""), text)

    def ids(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """A text without marks gets exactly the tokenizer's ids."""
        if not texts:
            return []
        options = {"add_special_tokens": add_special_tokens, "verbose": False}
        encoded = self._tokenizer(texts, return_attention_mask=False, **options)["input_ids"]
        return [
            self._spelled_out(text, options) if _MARK in text else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _spelled_out(self, text: str, options: dict[str, bool]) -> list[int]:
        """A tokenizer encodes each stretch between added tokens alone, and so does this."""
        encoded = self._tokenizer(text, return_offsets_mapping=True, **options)
        tokens = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        result: list[int] = []
        done = 0
        # The unknown token is an added one too, and may stand for the mark itself.
        groups = [
            (is_added, list(group))
            for is_added, group in itertools.groupby(tokens, lambda t: self._is_added(text, *t))
        ]
        for number, (is_added, group) in enumerate(groups):
            if is_added:
                result += [token for token, _ in group]
                done = max(done, *(end for _, (_, end) in group))
                continue
            following = [s for _, g in groups[number + 1 : number + 2] for _, (s, e) in g if e > s]
            stretch = self.unquoted(text[done : following[0] if following else None])
            # Some tokenizers put a space before the first stretch only.
            lead = _MARK * bool(done)
            result += self._plain.encode(lead + stretch, add_special_tokens=False).ids[len(lead) :]
        return result

    def _is_added(self, text: str, token: int, span: tuple[int, int]) -> bool:
        found = text[slice(*span)].strip()
        return token in self._added and found in ("", self._added[token].content.strip())

    @functools.cached_property
    def _plain(self) -> Any:
        """Returns the tokenizer without its added tokens."""
        import tokenizers

        backend = self._tokenizer.backend_tokenizer
        plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        plain.add_tokens([tokenizers.AddedToken(_MARK, normalized=False)])
        return plain


def _mark(token: str) -> str:
    return token[0] + _MARK + token[1:]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

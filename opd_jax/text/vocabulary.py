"""Tells what each token id means as bytes, and which ids spell given bytes."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opd_jax.errors import UserError

# An id that is no token has None.
Vocabulary = Sequence[bytes | None]
NO_TOKEN = -1

_STAND_INS = dict.fromkeys(range(0xDC80, 0xDD00), "\N{REPLACEMENT CHARACTER}")


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 upwards."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return {256 + rank: byte for rank, byte in enumerate(unprintable)}


def token_bytes(tokenizer: Any) -> list[bytes | None]:
    """Returns the bytes of text that each id stands for. They need not be whole characters."""
    decoder = tokenizer.backend_tokenizer.decoder
    byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
    alphabet = _byte_level_alphabet()
    # Gemma's runs of spaces are added tokens, and are spelled as any other of its tokens.
    added = {
        own.content for own in tokenizer.added_tokens_decoder.values() if byte_level or own.special
    }

    def meaning(token: str) -> bytes:
        if not byte_level and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if token in added:
            return token.encode()
        if not byte_level:
            return token.replace("▁", " ").encode()
        try:
            return token.translate(alphabet).encode("latin-1")
        except UnicodeEncodeError:  # Not spelled in the byte alphabet: it stands for itself.
            return token.encode()

    ids = tokenizer.get_vocab()
    table: list[bytes | None] = [None] * (max(ids.values()) + 1)
    for token, token_id in ids.items():
        table[token_id] = meaning(token)
    return table


def pieces(vocabulary: Vocabulary, ids: Sequence[int]) -> list[str]:
    """Returns each token's text. A split character belongs to the token that completes it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(vocabulary[i] or b"", n == len(ids)) for n, i in enumerate(ids, 1)]


def ids_by_text(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Maps bytes to ids. Of two with one meaning it takes the later: byte fallbacks come first."""
    return {meaning: token_id for token_id, meaning in enumerate(vocabulary) if meaning}


def counterparts(own: Vocabulary, other: Vocabulary) -> list[int]:
    """Maps each id, one to one, to the other vocabulary's with the same text, or to `NO_TOKEN`."""
    unchanged = {i for i, (a, b) in enumerate(zip(own, other, strict=False)) if a and a == b}
    own_ids, other_ids = (
        ids_by_text([None if i in unchanged else meaning for i, meaning in enumerate(vocabulary)])
        for vocabulary in (own, other)
    )
    found = [i if i in unchanged else NO_TOKEN for i in range(len(own))]
    for meaning, token_id in own_ids.items():
        found[token_id] = other_ids.get(meaning, NO_TOKEN)
    return found


def show(vocabulary: Vocabulary, token_id: int) -> str:
    meaning = vocabulary[token_id] if 0 <= token_id < len(vocabulary) else None
    return "no token" if meaning is None else repr(meaning.decode(errors="backslashreplace"))


def require_same(student: Vocabulary, teacher: Vocabulary) -> None:
    """To compare the models id by id is meaningless unless the ids agree."""
    differing = [
        token_id
        for token_id in range(max(len(student), len(teacher)))
        if student[token_id : token_id + 1] != teacher[token_id : token_id + 1]
    ]
    if differing:
        first = differing[0]
        raise UserError(
            f"The student and the teacher have different vocabularies: {len(differing)} token ids "
            f"differ. Id {first} is {show(student, first)} for the student and "
            f"{show(teacher, first)} for the teacher. Set vocabulary.match=auto, which compares "
            "tokens by their text."
        )


class Piece(NamedTuple):
    # `NO_TOKEN` for a byte that the vocabulary cannot spell.
    id: int
    size: int


class Speller:
    """Writes any bytes in a tokenizer's tokens, changing none of them."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._ids = ids_by_text(vocabulary)
        self._longest = max(map(len, self._ids))

    def __call__(self, texts: Sequence[bytes]) -> list[list[Piece]]:
        """Returns the tokenizer's own tokens, wherever they are exactly the text's bytes.

        They are not where the text is invalid UTF-8, or where the tokenizer normalises it, adds a
        space or lacks a character. There the longest token that fits is taken, again and again.
        """
        if not texts:
            return []
        # One stand-in character for each stray byte keeps the offsets in step with the text.
        escaped = [text.decode(errors="surrogateescape") for text in texts]
        encoded = self._tokenizer(
            [text.translate(_STAND_INS) for text in escaped],
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        rows = zip(escaped, encoded["input_ids"], encoded["offset_mapping"], strict=True)
        return [list(self._exact(*row)) for row in rows]

    def _exact(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> Iterator[Piece]:
        first = done = end = 0
        for index, (_, token_end) in enumerate(offsets):
            end = max(end, token_end)
            if index + 1 < len(ids) and offsets[index + 1][0] < end:
                continue  # The next token holds more of the same character.
            wanted = text[done:end].encode(errors="surrogateescape")
            group = ids[first : index + 1]
            # The tokenizer may have an id for which the model has no embedding.
            meanings = [
                self._vocabulary[i] or b"" if i < len(self._vocabulary) else b"" for i in group
            ]
            if b"".join(meanings) == wanted:
                yield from map(Piece, group, map(len, meanings))
            else:
                yield from self._greedy(wanted)
            first, done = index + 1, end
        yield from self._greedy(text[done:].encode(errors="surrogateescape"))

    def _greedy(self, text: bytes) -> Iterator[Piece]:
        while text:
            sizes = range(min(len(text), self._longest), 0, -1)
            size = next((size for size in sizes if text[:size] in self._ids), 1)
            yield Piece(self._ids.get(text[:size], NO_TOKEN), size)
            text = text[size:]

"""What each token id means, as bytes."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from opd_jax.errors import UserError

# An id that is no token has None.
Vocabulary = Sequence[bytes | None]
NO_TOKEN = -1


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others from U+0100 upwards."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return {256 + rank: byte for rank, byte in enumerate(unprintable)}


def token_bytes(tokenizer: Any) -> list[bytes | None]:
    """The bytes of text that each id stands for. They need not be whole characters."""
    decoder = tokenizer.backend_tokenizer.decoder
    byte_level = decoder is not None and b"ByteLevel" in decoder.__getstate__()
    alphabet = _byte_level_alphabet()
    added = tokenizer.get_added_vocab()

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
    """Each token's text. A character that is split belongs to the token that completes it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(vocabulary[i] or b"", n == len(ids)) for n, i in enumerate(ids, 1)]


def ids_by_text(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Of two ids with one meaning it takes the later: byte fallbacks come first, and go unused."""
    return {meaning: token_id for token_id, meaning in enumerate(vocabulary) if meaning}


def counterparts(own: Vocabulary, other: Vocabulary) -> list[int]:
    """For each id, the other vocabulary's id with the same text, or `NO_TOKEN`. One to one."""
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

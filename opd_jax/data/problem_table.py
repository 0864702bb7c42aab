"""Holds many problems in little memory."""

import array
import json
import pickle
import tempfile
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import xxhash

from opd_jax.data import instructions
from opd_jax.data.problem import Message, Problem, last_user_turn

# Up to this many problems are kept as a list, and tokenised before the first step.
SMALL = 20_000

_TEXT, _MESSAGES = b"T", b"M"
_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def text_key(text: str) -> int:
    """Hashes a problem's text without its known instructions, spaces and letter case."""
    text = instructions.strip(text)
    if not text.isascii():
        text = "".join(unicodedata.normalize("NFC", text).casefold().split())
    return xxhash.xxh3_64_intdigest(text.encode().lower().translate(None, b" \t\n\r\v\f"))


def messages_key(messages: Sequence[Message], fields: Mapping[str, str] | None = None) -> int:
    """Returns the `text_key` of a whole conversation, which for one message is that message's.

    What a template adds from other columns counts as more messages.
    """
    texts = [instructions.strip(message["content"]) for message in messages]
    added = [text for text in (fields or {}).values() if text not in texts[-1]]
    return text_key("\0".join(texts + added))


class ProblemTuple(NamedTuple):
    """Holds a `Problem`'s fields, in their order. A tuple is several times as quick to make."""

    messages: Sequence[Message]
    # An answer that is the number of an option waits for `ProblemTable.readings`.
    answer: Any = None
    untemplated: str | None = None
    privileged: str | None = None
    response: str | None = None
    reference: str | None = None
    row: Mapping[str, Any] = {}
    response_extras: Mapping[str, Any] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    fields: Mapping[str, str] | None = None
    privileged_fields: Mapping[str, str] | None = None


class ProblemTable(Sequence[Problem]):
    """The rows go to a temporary file, and memory keeps 40 bytes a problem.

    Fill it with `add`, and only then read it. `template` is applied as a problem is read.
    """

    def __init__(self, template: str = "") -> None:
        self.template = template
        # By kind of row, which of a numbered answer's letters is meant.
        self.readings: Mapping[Any, str] = {}
        # For each problem: a hash of its prompt, the prompt's size, and the two keys of `overlap`.
        self.prompt_keys, self.prompt_bytes = array.array("Q"), array.array("Q")
        self.messages_keys, self.text_keys = array.array("Q"), array.array("Q")
        # These two stay empty without their column: the privileged text's size, and a hash of
        # the messages with their response.
        self.privileged_bytes, self.response_keys = array.array("Q"), array.array("Q")
        # The problems with template arguments, for which a template may add text of any size.
        self.with_kwargs = array.array("Q")
        self._columns_hash = xxhash.xxh3_128()
        self._has_columns = False
        self._offsets = array.array("Q", [0])
        self._file = tempfile.TemporaryFile(buffering=2**16)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> "ProblemTable":
        if isinstance(problems, ProblemTable):
            return problems
        table = cls()
        for problem in problems:
            # Its template has been applied, so the fields are in the messages.
            table.add(ProblemTuple(**vars(problem))._replace(fields=None))
        return table

    def add(self, entry: ProblemTuple, unless_in: set[int] | None = None) -> bool:
        """Tells whether it was added. `unless_in` gains each prompt and response that is."""
        messages, _, _, privileged, response, _, _, extras, kwargs, fields, _ = entry
        if len(messages) == 1 and len(messages[0]) == 2:
            text = messages[0]["content"]
            prompt = _TEXT + text.encode()
        else:
            text = messages[last_user_turn(messages)]["content"]
            prompt = _MESSAGES + _encode_json(messages).encode()
        if kwargs or fields:
            prompt += _encode_json([kwargs, fields]).encode()
        key = pair_key = xxhash.xxh3_64_intdigest(prompt)
        if response is not None:
            said = _encode_json([response, extras]) if extras else response
            pair_key = xxhash.xxh3_64_intdigest(said.encode(), key)
        if unless_in is not None:
            if pair_key in unless_in:
                return False
            unless_in.add(pair_key)
        if privileged is not None or response is not None:
            columns = [len(self), privileged, response] + [extras] * bool(extras)
            self._columns_hash.update(_encode_json(columns).encode())
            self._has_columns = True
        if privileged is not None or self.privileged_bytes:
            self.privileged_bytes.extend([0] * (len(self) - len(self.privileged_bytes)))
            self.privileged_bytes.append(len((privileged or "").encode()))
        if kwargs:
            self.with_kwargs.append(len(self))
        if response is not None:
            self.response_keys.append(pair_key)
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(entry[:])))
        self.prompt_keys.append(key)
        self.prompt_bytes.append(len(prompt))
        self.text_keys.append(last_key := text_key(text))
        is_more = fields or len(messages) > 1
        self.messages_keys.append(messages_key(messages, fields) if is_more else last_key)
        return True

    def columns_digest(self) -> bytes:
        """Returns a hash of all privileged texts and responses, or nothing if there are none."""
        return self._columns_hash.digest() if self._has_columns else b""

    def __len__(self) -> int:
        return len(self.prompt_keys)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        with self._lock:
            self._file.seek(self._offsets[row])
            record = self._file.read(self._offsets[row + 1] - self._offsets[row])
        # Only `add` has written to this file, which has no name.
        entry = ProblemTuple(*pickle.loads(record))
        if isinstance(entry.answer, tuple):
            kind, letters = entry.answer
            letter = letters[self.readings[kind]]
            entry = entry._replace(answer=letter, reference=letter)
        return Problem(tuple(entry.messages), *entry[1:]).with_template(self.template)

"""Rows of JSON Lines, of a JSON array, or of objects that span lines. All are streamed."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from opd_jax.data.reading import escapes, json_tables, rows
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.references import TypedNumber
from opd_jax.data.reading.rows import BadRow, Row, Unreadable

_DECODER = json.JSONDecoder(parse_float=TypedNumber)
_CHUNK = 2**20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_TO_NEXT_ROW = re.compile(r'\s*,\s*(?=[{"])')
# An array, or an object whose first line ends where only a longer value can.
_SPANS_LINES = re.compile(r"\[|\{(.*([{\[:]|[^}],))?\s*$")
_TOO_DEEP = f"not valid JSON (nested over the limit of {rows.MAX_NESTING} levels). Flatten the row."

# A line number, the value that starts there or what is wrong with it, and its text.
_Value = tuple[int, Any, str]


def read(file: TextIO, layout: Layout) -> Iterator[Row]:
    number = 1
    while (head := file.readline(_CHUNK)) and not _NOT_SPACE.search(head):
        rows.require_few_blank_lines(number, 0)
        number += 1
    start = head.lstrip("\ufeff \t")
    # A line that fills the chunk may be a whole minified file.
    if len(head) == _CHUNK or _SPANS_LINES.match(start):
        values = _Document(file, start, number).values()
    else:
        values = _lines(file, start, number)
    first = list(itertools.islice(values, 2))
    # Among other rows, an object that looks like a table is a row with nested values.
    if len(first) == 1:
        number, value, text = first[0]
        is_sound = isinstance(value, dict) and not rows.undecodable(text)
        if is_sound and (inner := json_tables.rows_inside(value, layout)):
            yield from ((number, _checked(row, layout)) for row in inner)
            return
    for number, value, text in itertools.chain(first, values):
        yield number, _checked(value, layout, text)


def _lines(file: TextIO, head: str, first: int) -> Iterator[_Value]:
    lines = itertools.chain([head], rows.bounded_lines(file, first + 1))
    for number, line in enumerate(lines, first):
        if text := line.strip():
            try:
                value, end = _DECODER.raw_decode(text)
                if end < len(text):
                    raise json.JSONDecodeError("Extra data", text, end)
            except (ValueError, RecursionError) as error:
                fix = f"Write one object a line: {rows.EXAMPLE}"
                value = BadRow(_invalid(error, fix))
            yield number, value, text


def _invalid(error: Exception, fix: str) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON (a number is too long). {fix}"
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if "escape" in error.msg:
        fix = escapes.FIX
    elif after.startswith(("//", "/*", "#")):
        fix = "Remove the comment."
    elif before.endswith(",") and after.startswith(("}", "]")):
        fix = f"Remove the comma before {after[0]}."
    return f"not valid JSON ({error.msg}). {fix}"


def _checked(value: Any, layout: Layout, text: str | None = None) -> dict[str, Any] | BadRow:
    """The value's own `text`, where it has one, shows quickly that most rows are sound."""
    if type(value) is str:
        value = {"prompt": value}
    if text and not text.isascii() and (wrong_byte := rows.undecodable(text)):
        return wrong_byte
    if type(value) is not dict:
        not_a_row = f"not a JSON object. Write each row like {rows.EXAMPLE}"
        return value if isinstance(value, BadRow) else BadRow(not_a_row)
    if (not text or text.count("{") + text.count("[") > rows.MAX_NESTING) and _is_too_deep(value):
        return BadRow(_TOO_DEEP)
    if not text or ("\\" in text and escapes.SUSPECT.search(text)):
        return escapes.lost_command(value, layout) or value
    return value


def _is_too_deep(row: dict[str, Any]) -> bool:
    level: list[Any] = [row]
    for _ in range(rows.MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in (dict, list)
        ]
        if not level:
            return False
    return True


class _Document:
    """Decodes one value at a time, since `json.load` holds a whole file and forgets its lines."""

    def __init__(self, file: TextIO, head: str, line: int) -> None:
        self._file, self._buffer, self._at, self._line = file, head, 0, line

    def values(self) -> Iterator[_Value]:
        arrays = 0
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            arrays += 1
            # Each array may be a question and its answer.
            if arrays > 1 and self._peek() == '"':
                fix = f"Write one array of prompts, or each row like {rows.EXAMPLE}"
                raise Unreadable(self._line, f"this is a second array of texts. {fix}")
            while not self._take("]"):
                yield self._value()
                # The usual case, in one match: a million rows make it worth seconds.
                while gap := _TO_NEXT_ROW.match(self._buffer, self._at):
                    self._advance(gap.end())
                    yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise Unreadable(
                        self._line, "not valid JSON (a comma or the closing ] is missing). Add it."
                    )

    def _value(self) -> _Value:
        """Decodes the value at the character that was moved to."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except json.JSONDecodeError as error:
                # Near the buffer's end, the rest of the value may just not have been read yet.
                cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if cut and len(self._buffer) - self._at > rows.MAX_ROW_CHARACTERS:
                    raise self._too_large() from None
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise Unreadable(self._line, _invalid(error, "Repair the file.")) from None
            except (ValueError, RecursionError) as error:
                raise Unreadable(self._line, _invalid(error, "Put it in quotes.")) from None
        if end - self._at > rows.MAX_ROW_CHARACTERS:
            raise self._too_large()
        row = self._line, value, self._buffer[self._at : end]
        self._advance(end)
        return row

    def _too_large(self) -> Unreadable:
        fix = (
            "Shorten it. If it holds all the rows, save them as a plain array or as JSONL "
            '(in pandas, with orient="records").'
        )
        return Unreadable(self._line, f"{rows.TOO_LARGE}. {fix}")

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _peek(self) -> str:
        """Moves to the next character that is not a space. Empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._file.read(_CHUNK):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

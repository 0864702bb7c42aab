"""Streams the rows of JSON Lines, of a JSON array, or of objects that span lines."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from opd_jax.data.reading import choices, rows
from opd_jax.data.reading.columns import CONTEXT, STEM, SYSTEM, column_name
from opd_jax.data.reading.row_parser import RowParser
from opd_jax.data.reading.rows import BadRow, Row, UnreadableFile
from opd_jax.grading.references import TypedNumber

_DECODER = json.JSONDecoder(parse_float=TypedNumber)
_CHUNK = 2**20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_TO_NEXT_ROW = re.compile(r'\s*,\s*(?=[{"])')
# An array, or an object whose first line ends where only a longer value can.
_SPANS_LINES = re.compile(r"\[|\{(.*([{\[:]|[^}],))?\s*$")
_TOO_DEEP = f"not valid JSON (nested over the limit of {rows.MAX_NESTING} levels). Flatten the row."

# A line number, the value that starts there or what is wrong with it, and its text.
_Value = tuple[int, Any, str]

_SHARED = (*SYSTEM, *CONTEXT)
_ABOUT = ("instruction", "input", "query", *STEM)

_ESCAPE_FIX = "Write each backslash twice, as in \\\\frac, or save the file with a JSON library."

_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_CODES = {letter: f"u{ord(character):04x}" for character, letter in _LETTERS.items()}
# What is left of a command, by the character that its backslash and first letter become.
_SURE = {
    "\b": "[a-z]+",
    "\f": "rac|orall|box|lat|rown",
    "\n": "abla|otin|ewline|onumber|oindent|[lg]eq|subseteq",
    "\r": "ight(?:arrow|leftharpoons)?|angle|ceil|floor|[vV]ert|brace|ho",
    "\t": (
        r"imes|heta|ilde|riangle[a-z]*|herefore|(?:frac|binom)(?= ?\{|\d\d)"
        r"|ext(?:bf|it|rm|tt|s[cf]|style|normal|dollar)"
    ),
}
# These could be words or variables.
_UNSURE = {"\n": "eq?|u|eg|ot|i|mid|parallel|exists", "\r": "m", "\t": "o|op|au|anh?|ext|ag"}
_REACH = 80
_MATH_OPENS = re.compile(r"(?:(?<![\w$])\$|\\\()(?![ \n])[^$\n]*\Z")
_MATH_CLOSES = re.compile(r"[^$\n]*(?:(?<!\s)\$(?![\w${(])|\\\))")
_ARGUMENT = re.compile(r"\text\{|\tag\{|\rm\{")
# As in `x \neq 0`. A line that starts with `eq` goes on as `eq = ...` or `eq1: ...`.
_RELATION = re.compile(
    r"(?<![^\W\d_]{2})(?:(?<=[\w)}])\neq |(?<=[\w)}] )(?:\neq ?|\ne |\to ))"
    r"-?(?:\d+|[a-z]|\\[a-z]+)(?!\w|\s*[:=])"
)


def read(file: TextIO, parser: RowParser) -> Iterator[Row]:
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
        if is_sound and (inner := _rows_inside(value, parser)):
            yield from ((number, _checked(row, parser)) for row in inner)
            return
    for number, value, text in itertools.chain(first, values):
        yield number, _checked(value, parser, text)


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
        fix = _ESCAPE_FIX
    elif after.startswith(("//", "/*", "#")):
        fix = "Remove the comment."
    elif before.endswith(",") and after.startswith(("}", "]")):
        fix = f"Remove the comma before {after[0]}."
    return f"not valid JSON ({error.msg}). {fix}"


def _checked(value: Any, parser: RowParser, text: str | None = None) -> dict[str, Any] | BadRow:
    """Returns the row or its fault. The value's own `text` shows quickly that most are sound."""
    if type(value) is str:
        value = {"prompt": value}
    if text and not text.isascii() and (wrong_byte := rows.undecodable(text)):
        return wrong_byte
    if type(value) is not dict:
        not_a_row = f"not a JSON object. Write each row like {rows.EXAMPLE}"
        return value if isinstance(value, BadRow) else BadRow(not_a_row)
    if (not text or text.count("{") + text.count("[") > rows.MAX_NESTING) and _is_too_deep(value):
        return BadRow(_TOO_DEEP)
    if not text or ("\\" in text and _SUSPECT.search(text)):
        return _lost_command(value, parser) or value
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
                raise UnreadableFile(self._line, f"this is a second array of texts. {fix}")
            while not self._take("]"):
                yield self._value()
                # The usual case, in one match: a million rows make it worth seconds.
                while gap := _TO_NEXT_ROW.match(self._buffer, self._at):
                    self._advance(gap.end())
                    yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise UnreadableFile(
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
                    raise UnreadableFile(self._line, _invalid(error, "Repair the file.")) from None
            except (ValueError, RecursionError) as error:
                raise UnreadableFile(self._line, _invalid(error, "Put it in quotes.")) from None
        if end - self._at > rows.MAX_ROW_CHARACTERS:
            raise self._too_large()
        row = self._line, value, self._buffer[self._at : end]
        self._advance(end)
        return row

    def _too_large(self) -> UnreadableFile:
        fix = (
            "Shorten it. If it holds all the rows, save them as a plain array or as JSONL "
            '(in pandas, with orient="records").'
        )
        return UnreadableFile(self._line, f"{rows.TOO_LARGE}. {fix}")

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


def _rows_inside(table: dict[str, Any], parser: RowParser) -> list[Any]:
    """Returns the rows of an object that holds a whole table, or none if it is a row itself."""
    if parser.has_prompt(table):
        # Beside a list of rows, an "instruction" or a "goal" is about them all.
        is_shared = not parser.has_prompt(name for name in table if column_name(name) not in _ABOUT)
        return _by_column(table, parser) or (_listed(table, parser) if is_shared else [])
    columns, data = table.get("columns", []), table.get("data", [])
    if _all(columns, str) and _all(data, list) and {len(row) for row in data} == {len(columns)}:
        return [_row(columns, cells) for cells in data]  # pandas' orient="split".
    if _all(list(table.values()), dict) and all(map(parser.has_prompt, table.values())):
        return [_row(row, row.values()) for row in table.values()]  # Each under its id.
    return _listed(table, parser)


def _listed(table: dict[str, Any], parser: RowParser) -> list[Any]:
    """Returns the one list of rows, each with the text that the object gives them all."""
    lists = [name for name, value in table.items() if _are_rows(name, value, parser)]
    if len(lists) != 1:
        return []
    (key,) = lists
    found = table[key]
    if isinstance(found[0], str):
        # As in RACE's files, "questions" may have "options" and "answers" beside them.
        beside = {
            name.removesuffix("s") if name in ("answers", "solutions") else name: value
            for name, value in table.items()
            if isinstance(value, list) and len(value) == len(found)
        }
        beside["prompt" if key == "data" else key.removesuffix("s")] = beside.pop(key)
        found = [_row(beside, cells) for cells in zip(*beside.values(), strict=True)]
    shared = {k: v for k, v in table.items() if column_name(k) in _SHARED and isinstance(v, str)}
    return [shared | row if isinstance(row, dict) else row for row in found]


def _by_column(table: dict[str, Any], parser: RowParser) -> list[Any]:
    columns = list(table.values())
    prompts = next(column for name, column in table.items() if parser.has_prompt([name]))
    if _all(columns, dict) and all(column.keys() == prompts.keys() for column in columns):
        # pandas' default. A message, or one column with other keys, is a row's nested prompt.
        if (len(columns) > 1 and "content" not in prompts) or all(map(str.isdecimal, prompts)):
            return [_row(table, (column[key] for column in columns)) for key in prompts]
        return []
    # Objects among the prompts would be one row's messages.
    is_table = _all(columns, list) and not any(isinstance(prompt, dict) for prompt in prompts)
    if is_table and {len(column) for column in columns} == {len(prompts)}:
        return [_row(table, cells) for cells in zip(*columns, strict=True)]
    return []


def _are_rows(name: str, value: Any, parser: RowParser) -> bool:
    if _all(value, str):
        return name == "data" or parser.has_prompt([name.removesuffix("s")])
    return isinstance(value, list) and _all(value[:1], dict) and parser.has_prompt(value[0])


def _all(values: Any, kind: type) -> Any:
    return isinstance(values, list) and values and all(isinstance(item, kind) for item in values)


def _row(names: Any, cells: Any) -> dict[str, Any]:
    # Where a column has a gap, pandas writes its whole numbers as 5.0.
    plain = (
        float(cell) if type(cell) is TypedNumber and cell.is_integer() else cell for cell in cells
    )
    return dict(zip(names, plain, strict=True))


def _commands(rests: dict[str, str], spell: Callable[[str], str] = str) -> str:
    either = "|".join(f"{spell(first)}(?:{rest})" for first, rest in rests.items())
    return f"(?:{either})(?![A-Za-z])"


_TYPED = "|".join(_commands(rests, _LETTERS.__getitem__) for rests in (_SURE, _UNSURE))
# Finds, in a row's JSON text, a command after an odd number of backslashes.
_SUSPECT = re.compile(rf"(\\(?<!\\\\)(?:\\\\)*+)({_TYPED})")
_COMMAND = re.compile(f"(?P<sure>{_commands(_SURE)})|{_commands(_UNSURE)}")


def unmistakable(text: str) -> str:
    r"""Respells JSON so that no control character in it reads as LaTeX: `\f` becomes `\u000c`."""
    return _SUSPECT.sub(lambda found: found[1] + _CODES[found[2][0]] + found[2][1:], text)


def _lost_command(row: dict[str, Any], parser: RowParser) -> BadRow | None:
    r"""Finds LaTeX typed with one backslash, as `\frac` reads as a form feed and `rac`.

    It looks in the columns that are in use. Honest text has tabs and newlines too, so a command
    counts only where what is left of it could not start a line or a cell.
    """
    options = choices.spread_over(row)
    for column in (name for name in row if parser.uses(column_name(name)) or name in options):
        for text in _texts(row[column]):
            for found in _COMMAND.finditer(text):
                if found["sure"] or _is_in_formula(text, *found.span()):
                    return _complaint(column, found[0], parser)
    return None


def _complaint(column: str, as_read: str, parser: RowParser) -> BadRow:
    escape, fix = "\\" + _LETTERS[as_read[0]], _ESCAPE_FIX
    if parser.section == "data":  # A benchmark's rows cannot be skipped.
        fix += " To leave such rows out, set data.skip_broken_rows=True."
    return BadRow(
        f'"{column}" has {escape}{as_read[1:]} with one backslash, and JSON reads {escape} as a '
        f"control character. {fix}"
    )


def _is_in_formula(text: str, start: int, end: int) -> bool:
    if _ARGUMENT.match(text, start) or _RELATION.match(text, start):
        return True
    opens = _MATH_OPENS.search(text, max(0, start - _REACH), start)
    return bool(opens and _MATH_CLOSES.match(text, end, end + _REACH))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)

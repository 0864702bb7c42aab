"""Reads the rows of CSV, TSV and text files.

Every cell stays text, so that `070` and `1/2` stay as typed.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from opd_jax.data.reading import rows
from opd_jax.data.reading.cells import texts
from opd_jax.data.reading.columns import column_name
from opd_jax.data.reading.row_parser import RowParser
from opd_jax.data.reading.rows import BadRow, Row, UnreadableFile
from opd_jax.grading.references import DecimalComma

_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_LINES_SEARCHED = 50

# A cell that is one number, with any sign and unit.
_NUMBER = r"[-+\u2212€$£ ]*(?:{})[^\d,]*"
_COMMA = re.compile(_NUMBER.format(r"(?:\d{1,3}(?:[. \xa0\u202f]\d{3})+|\d+),\d+(?:[eE][-+]?\d+)?"))
_POINT = re.compile(_NUMBER.format(r"[\d,]*\.\d+|\d{1,3}(?:,\d{3}){2,}"))
_EITHER = re.compile(_NUMBER.format(r"[1-9]\d{0,2}[.,]\d{3}"))
_GROUPED_BY_POINTS = re.compile(_NUMBER.format(r"[1-9]\d{0,2}(?:\.\d{3})+"))

_TOTAL = re.compile(r"(?:grand )?totals?:?", re.IGNORECASE)
_SUM = re.compile(r"[-+\u2212€$£ ]*\d[\d.,\s]*[%€$£]?")

_DELIMITER = re.compile(r"[,;\t|]")
_NOT_TEXT = "this is not text. Save the file as UTF-8."


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


class _DecimalSign:
    """Learns from a table's first lines whether `1,250` and `1.250` are thousands."""

    def __init__(self, lines: list[str]) -> None:
        cells = [cell.strip('" \r\n') for line in lines for cell in line.split(";")]
        clear = [cell for cell in cells if not _EITHER.fullmatch(cell)]
        self._is_comma = any(map(_COMMA.fullmatch, clear))
        self._is_point = any(map(_POINT.fullmatch, clear))

    def read(self, cell: str) -> str:
        if self._is_comma and not self._is_point and _GROUPED_BY_POINTS.fullmatch(cell):
            return DecimalComma(cell)
        if not _COMMA.fullmatch(cell):
            return cell
        if not _EITHER.fullmatch(cell):
            return DecimalComma(cell)
        if self._is_comma == self._is_point:
            raise BadRow(
                f"in a table with semicolons, the answer {cell} can be read in two ways. Write it "
                f"as {cell.replace(',', '')}, or with a fourth decimal place."
            )
        return DecimalComma(cell) if self._is_comma else cell


def read(file: TextIO, parser: RowParser, usual_delimiter: str) -> Iterator[Row]:
    """Reads a table. If it closes with a row of totals, that row is broken."""
    held: list[Row] = []
    for number, row in _table_rows(file, parser, usual_delimiter):
        yield from held
        held = [(number, row)] if _looks_like_totals(row) else []
        if not held:
            yield number, row
    for number, _ in held:
        yield number, BadRow("this last row holds the table's totals, and no prompt. Remove it.")


def _looks_like_totals(row: dict[str, Any] | BadRow) -> bool:
    cells = (str(cell).strip() for cell in (() if isinstance(row, BadRow) else row.values()))
    return bool(_TOTAL.fullmatch(next(cells, ""))) and all(map(_SUM.fullmatch, filter(None, cells)))


def _table_rows(file: TextIO, parser: RowParser, usual_delimiter: str) -> Iterator[Row]:
    # The module's own limit is global, and is below the length of a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_CHARACTERS))
    lines = rows.bounded_lines(file)
    top = list(itertools.islice(lines, _LINES_SEARCHED))
    if not "".join(top).strip():
        return
    header = _find_header(top, parser, usual_delimiter)
    # Spaces around the header's names show that spaces around cells are layout, not text.
    padded = any(cell != cell.strip() for cell in header.cells[1:])
    names = [column_name(cell) for cell in header.cells]
    if twice := [name for name in names if parser.uses(name) and names.count(name) > 1]:
        raise UnreadableFile(header.line, f'two columns are named "{twice[0]}". Rename one.')
    answers = parser.answer_columns.intersection(names)
    # Spreadsheets part cells with semicolons where the comma is the decimal sign.
    decimals = _DecimalSign(top[header.line :]) if header.delimiter == ";" else None
    reader = csv.reader(
        itertools.chain(top[header.line :], lines),
        delimiter=header.delimiter,
        skipinitialspace=padded,
        strict=True,
    )
    number = header.line + 1
    try:
        for cells in reader:
            joined = "".join(cells)
            # Files that were joined repeat their header.
            if joined.strip() and cells != header.cells:
                cells = [cell.strip() for cell in cells] if padded else cells
                row = rows.undecodable(joined) or _named(cells, names, header.delimiter)
                if not isinstance(row, BadRow):
                    row = _with_references(row, answers, decimals)
                yield number, row
            number = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UnreadableFile(
                number, f"{rows.TOO_LARGE}. Close its quote, or shorten it."
            ) from None
        raise UnreadableFile(
            number,
            f"a quote is not closed, or text follows it ({error}). Put the whole cell in quotes, "
            'and write each " inside it as "".',
        ) from None


def _with_references(
    row: dict[str, Any], names: Iterable[str], decimals: _DecimalSign | None
) -> dict[str, Any] | BadRow:
    for name in names:
        if cell := row.get(name):
            try:
                row[name] = texts(cell) or (decimals.read(cell) if decimals else cell)
            except BadRow as error:
                return error
    return row


def _find_header(top: list[str], parser: RowParser, usual_delimiter: str) -> _Header:
    """Finds the line that names a prompt column. A title above may too, but names fewer columns."""
    candidates = []
    for number, line in enumerate(top, 1):
        for delimiter in (usual_delimiter, *_DELIMITERS):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            cells = [cell.replace('"', "") for cell in cells]
            if parser.has_prompt(cells):
                candidates.append(_Header(number, delimiter, cells))
    if not candidates:
        number, line = next((n, line) for n, line in enumerate(top, 1) if line.strip())
        complaint = rows.undecodable(line) or (
            f"no header names a prompt column (the file starts with {line.strip()[:80]!r}). "
            f"{parser.prompt_fix}"
        )
        raise UnreadableFile(number, str(complaint))
    header = max(candidates, key=lambda h: sum(parser.uses(column_name(c)) for c in h.cells))
    # A line of nothing but known names is a header, whatever is above it.
    if not all(parser.uses(column_name(cell)) for cell in header.cells):
        for number, line in enumerate(top[: header.line - 1], 1):
            if _could_head(line, header):
                raise UnreadableFile(
                    number,
                    f"this looks like the header ({line.strip()[:80]!r}), but line {header.line} "
                    f"names the prompt's column. If line {header.line} is the header, remove the "
                    f"lines above it. If not, check the prompt's column. {parser.prompt_fix}",
                )
    return header


def _could_head(line: str, below: _Header) -> bool:
    """Tells whether the line has a name for each cell of the one below, as a title does not."""
    cells = next(csv.reader([line], delimiter=below.delimiter), [])
    if len(cells) != len(below.cells) or sum(bool(cell.strip()) for cell in cells) < 2:
        return False
    # pandas gives its index, the first column, no name.
    pairs = zip(cells[1:], below.cells[1:], strict=True)
    return all(name.strip() or not cell.strip() for name, cell in pairs)


def _named(cells: list[str], names: list[str], delimiter: str) -> dict[str, Any] | BadRow:
    if len(cells) != len(names) and any(cell.strip() for cell in cells[len(names) :]):
        return BadRow(
            f"the row has {len(cells)} cells and the header {len(names)}. Put quotes around text "
            f"that holds a {_DELIMITERS[delimiter]}."
        )
    if len(cells) < len(names) and any(names[len(cells) :]):
        return BadRow(
            f"the row has {len(cells)} cells and the header {len(names)}. Add the missing ones, "
            "put quotes around text that spans lines, or remove the row."
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if cell}


def read_lines(file: TextIO, parser: RowParser) -> Iterator[Row]:
    """Reads a text file, which has a prompt on each line unless it is a table."""
    lines = rows.bounded_lines(file)
    top = list(itertools.islice(lines, _LINES_SEARCHED))
    lines = itertools.chain(top, lines)
    if _is_table([line.strip() for line in top if line.strip()], parser):
        yield from read(rows.as_file(lines), parser, ",")
        return
    _refuse_paragraphs(top)
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            yield number, BadRow(_NOT_TEXT)
        elif text := line.strip():
            yield number, rows.undecodable(text) or {"prompt": text}


def _is_table(lines: list[str], parser: RowParser) -> bool:
    """Tells whether lines are a table, which would show its answers if taken for prompts."""
    cells = [_DELIMITER.split(line.replace('"', "")) for line in lines]
    if len(lines) > 1 and all("\t" in line for line in lines):
        return True
    # Further down, a word such as "Problem" may be part of the text.
    return any(
        parser.has_prompt(names) and (not index or _are_names(names))
        for index, names in enumerate(cells)
    )


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 1 and all(len(cell.split()) <= 2 and "?" not in cell for cell in cells)


def _refuse_paragraphs(top: list[str]) -> None:
    runs = itertools.groupby(enumerate(top, 1), lambda line: bool(line[1].strip()))
    blocks = [[number for number, _ in run] for has_text, run in runs if has_text]
    long = [block for block in blocks if len(block) > 1]
    if len(blocks) > 2 and len(long) > len(blocks) / 2:
        raise UnreadableFile(
            long[0][0],
            "a prompt here may be a line or a paragraph. For a prompt on each line, remove the "
            f"blank lines. For longer ones, write JSONL: {rows.EXAMPLE}",
        )

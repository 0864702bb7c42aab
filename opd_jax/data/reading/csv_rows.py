"""Rows of CSV and TSV files. Every cell stays text, so that `070` and `1/2` stay as typed."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from opd_jax.data.reading import rows
from opd_jax.data.reading.cells import texts
from opd_jax.data.reading.columns import column_name
from opd_jax.data.reading.decimals import DecimalSign
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.rows import BadRow, Row, Unreadable

_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}
_LINES_SEARCHED = 50


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read(file: TextIO, layout: Layout, usual_delimiter: str) -> Iterator[Row]:
    # The module's own limit is global, and is below the length of a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_CHARACTERS))
    lines = rows.bounded_lines(file)
    top = list(itertools.islice(lines, _LINES_SEARCHED))
    if not "".join(top).strip():
        return
    header = _find_header(top, layout, usual_delimiter)
    # Spaces around the header's names show that spaces around cells are layout, not text.
    padded = any(cell != cell.strip() for cell in header.cells[1:])
    names = [column_name(cell) for cell in header.cells]
    if twice := [name for name in names if layout.uses(name) and names.count(name) > 1]:
        raise Unreadable(header.line, f'two columns are named "{twice[0]}". Rename one.')
    answers = layout.answer_columns.intersection(names)
    # Spreadsheets part cells with semicolons where the comma is the decimal sign.
    decimals = DecimalSign(top[header.line :]) if header.delimiter == ";" else None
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
            raise Unreadable(number, f"{rows.TOO_LARGE}. Close its quote, or shorten it.") from None
        raise Unreadable(
            number,
            f"a quote is not closed, or text follows it ({error}). Put the whole cell in quotes, "
            'and write each " inside it as "".',
        ) from None


def _with_references(
    row: dict[str, Any], names: Iterable[str], decimals: DecimalSign | None
) -> dict[str, Any] | BadRow:
    for name in names:
        if cell := row.get(name):
            try:
                row[name] = texts(cell) or (decimals.read(cell) if decimals else cell)
            except BadRow as error:
                return error
    return row


def _find_header(top: list[str], layout: Layout, usual_delimiter: str) -> _Header:
    """The line that names a prompt column. A title above it may too, but names fewer columns."""
    candidates = []
    for number, line in enumerate(top, 1):
        for delimiter in (usual_delimiter, *_DELIMITERS):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            cells = [cell.replace('"', "") for cell in cells]
            if layout.has_prompt(cells):
                candidates.append(_Header(number, delimiter, cells))
    if not candidates:
        number, line = next((n, line) for n, line in enumerate(top, 1) if line.strip())
        complaint = rows.undecodable(line) or (
            f"no header names a prompt column (the file starts with {line.strip()[:80]!r}). "
            f"{layout.prompt_fix}"
        )
        raise Unreadable(number, str(complaint))
    header = max(candidates, key=lambda h: sum(layout.uses(column_name(c)) for c in h.cells))
    # A line of nothing but known names is a header, whatever is above it.
    if not all(layout.uses(column_name(cell)) for cell in header.cells):
        for number, line in enumerate(top[: header.line - 1], 1):
            if _could_head(line, header):
                raise Unreadable(
                    number,
                    f"this looks like the header ({line.strip()[:80]!r}), but line {header.line} "
                    f"names the prompt's column. If line {header.line} is the header, remove the "
                    f"lines above it. If not, check the prompt's column. {layout.prompt_fix}",
                )
    return header


def _could_head(line: str, below: _Header) -> bool:
    """Whether the line has a name for each cell of the one below, as a title does not."""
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

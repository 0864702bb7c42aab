"""Rows of an xlsx workbook. Each sheet is read as the CSV file that shows the same cells."""

import collections
import csv
import io
import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from opd_jax.data.reading import csv_rows, names, number_formats, rows
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.rows import BadRow, Row, Unreadable
from opd_jax.errors import UserError, first_line

_log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 200_000_000
_MAX_ROWS = 2**20  # Excel's own limit.
_ROWS_SEARCHED = 50
# Opens the text of a cell that has no value to show. XML cannot hold this character.
_FAULT = "\x01"
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})""")


def read(
    file: IO[bytes], path: str, layout: Layout, default_split: str
) -> Iterator[tuple[str, Iterator[Row]]]:
    """Yields each visible sheet that names a prompt column, with the start of its rows' places."""
    values, formulas = _open(file, path)
    sheets = {
        sheet.title: _Sheet(sheet, formulas[sheet.title], path)
        for sheet in values.worksheets
        if sheet.sheet_state == "visible"
    }
    filled = [title for title, sheet in sheets.items() if sheet.width]
    headed = [title for title in filled if any(map(layout.has_prompt, sheets[title].top))]
    if headed and (others := ", ".join(title for title in filled if title not in headed)):
        _log.warning("Sheets of %s that name no prompt column are not read: %s.", path, others)
    fix = "Hide the sheets that you do not want, or save each as a file."
    for title in names.of_one_split(path, headed or filled[:1], default_split, fix):
        yield f"{sheets[title].place}, row", sheets[title].rows(layout)


def _open(file: IO[bytes], path: str) -> tuple[Any, Any]:
    """Returns the workbook with its formulas' results, and with the formulas themselves."""
    try:
        members = zipfile.ZipFile(file).infolist()
        if not any(member.filename.endswith("workbook.xml") for member in members):
            raise UserError(
                f"{path} is a zip archive, and no xlsx workbook. Unpack it, or save it as xlsx."
            )
        if sum(m.file_size for m in members if "/media/" not in m.filename) > MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes for a "
                "workbook. Save it as CSV UTF-8."
            )
        with warnings.catch_warnings(action="ignore"):  # Of styles and features that it drops.
            values, formulas = (
                openpyxl.load_workbook(file, read_only=True, data_only=only, keep_links=False)
                for only in (True, False)
            )
        return values, formulas
    except UserError:
        raise
    except Exception as error:  # The archive, its XML and openpyxl each raise their own kinds.
        raise OSError(first_line(error)) from error


class _Sheet:
    def __init__(self, values: Any, formulas: Any, path: str) -> None:
        self.place = f"{path}, sheet {values.title}"
        # Many programs state a wrong size, and openpyxl would stop there.
        values.reset_dimensions()
        formulas.reset_dimensions()
        self._values, self._formulas = values, formulas
        self.top = list(itertools.islice(self._texts(None), _ROWS_SEARCHED))
        self.width = max(
            (column for row in self.top for column, text in enumerate(row, 1) if text), default=0
        )

    def rows(self, layout: Layout) -> Iterator[Row]:
        # A cell may span lines.
        row_of_line = [0]

        def lines() -> Iterator[str]:
            for number, texts in self._filled_down(layout):
                for line in _as_csv(texts):
                    row_of_line.append(number)
                    yield line

        try:
            for line, row in csv_rows.read(rows.as_file(lines()), layout, ","):
                yield row_of_line[line], _without_faults(row, layout)
        except Unreadable as error:
            place = f"{self.place}, row {row_of_line[error.line]}"
            raise UserError(f"{place}: {error.complaint}") from None

    def _filled_down(self, layout: Layout) -> Iterator[tuple[int, list[str]]]:
        """Gives a merged cell, such as a passage beside several questions, to each of its rows."""
        # In its streaming mode, openpyxl does not report them.
        with self._values._get_source() as source:
            ranges = [range_boundaries(found.decode()) for found in _MERGED.findall(source.read())]
        starts = collections.defaultdict(list)
        for column, first, _, last in ranges:
            if column <= self.width:
                starts[first].append((column - 1, last))
        merged: dict[int, tuple[str, int]] = {}
        for number, texts in enumerate(self._texts(self.width), 1):
            if any(texts):
                for column, (text, last) in merged.items():
                    texts[column] = text if number <= last else texts[column]
            if number in starts and not layout.has_prompt(texts):  # Not the header's.
                merged |= {column: (texts[column], last) for column, last in starts[number]}
            yield number, texts

    def _texts(self, width: int | None) -> Iterator[list[str]]:
        # Read only as far as a blank cell makes it necessary.
        formulas = enumerate(self._formulas.iter_rows(max_col=width, values_only=True), 1)
        size = 0
        try:
            for number, cells in enumerate(self._values.iter_rows(max_col=width), 1):
                # Many cells can share one stored text.
                size += sum(len(cell.value or "") for cell in cells if cell.data_type == "s")
                if number > _MAX_ROWS or size > MAX_UNPACKED_BYTES:
                    raise UserError(
                        f"{self.place} is over the limit of {_MAX_ROWS:,} rows or "
                        f"{MAX_UNPACKED_BYTES:,} characters. Save it as CSV UTF-8."
                    )
                texts = list(map(_text, cells))
                if any(texts) and (blanks := [i for i, c in enumerate(cells) if _is_blank(c)]):
                    typed = next(row for at, row in formulas if at == number)
                    for index in blanks:
                        if typed[index] is not None:
                            texts[index] = f"{_FAULT}a formula with no saved result"
                yield texts
        except UserError:
            raise
        except Exception as error:
            raise OSError(first_line(error)) from error


def _is_blank(cell: Any) -> bool:
    # A formula that gives empty text has another type.
    return cell is not EMPTY_CELL and cell.value is None and cell.data_type == "n"


def _text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return f"{_FAULT}the error {cell.value}"
    if isinstance(cell.value, str):
        return unescape(cell.value)
    return number_formats.shown(cell.value, cell.number_format or "General")


def _as_csv(texts: Iterable[str]) -> Iterable[str]:
    lines = io.StringIO(newline=None)
    csv.writer(lines, quoting=csv.QUOTE_ALL).writerow(texts)
    lines.seek(0)
    return lines


def _without_faults(row: dict[str, Any] | BadRow, layout: Layout) -> dict[str, Any] | BadRow:
    if isinstance(row, BadRow):
        return row
    faulty = [name for name, text in row.items() if isinstance(text, str) and text[:1] == _FAULT]
    for name in faulty:
        if layout.uses(name):
            return BadRow(
                f'"{name}" holds {row[name][1:]}. Open the workbook in a spreadsheet program, '
                "mend the cell and save it."
            )
        del row[name]
    return row

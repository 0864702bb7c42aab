"""Rows of a text file, which has a prompt on each line unless it is a table."""

import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from opd_jax.data.reading import csv_rows, rows
from opd_jax.data.reading.layout import Layout
from opd_jax.data.reading.rows import BadRow, Row, Unreadable

_LINES_SEARCHED = 50
_DELIMITER = re.compile(r"[,;\t|]")
_NOT_TEXT = "this is not text. Save the file as UTF-8."


def read(file: TextIO, layout: Layout) -> Iterator[Row]:
    lines = rows.bounded_lines(file)
    top = list(itertools.islice(lines, _LINES_SEARCHED))
    lines = itertools.chain(top, lines)
    if _is_table([line.strip() for line in top if line.strip()], layout):
        yield from csv_rows.read(rows.as_file(lines), layout, ",")
        return
    _refuse_paragraphs(top)
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            yield number, BadRow(_NOT_TEXT)
        elif text := line.strip():
            yield number, rows.undecodable(text) or {"prompt": text}


def _is_table(lines: list[str], layout: Layout) -> bool:
    """Taken for prompts, a table's lines would show the models their answers."""
    cells = [_DELIMITER.split(line.replace('"', "")) for line in lines]
    if len(lines) > 1 and all("\t" in line for line in lines):
        return True
    # Further down, a word such as "Problem" may be part of the text.
    return any(
        layout.has_prompt(names) and (not index or _are_names(names))
        for index, names in enumerate(cells)
    )


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 1 and all(len(cell.split()) <= 2 and "?" not in cell for cell in cells)


def _refuse_paragraphs(top: list[str]) -> None:
    runs = itertools.groupby(enumerate(top, 1), lambda line: bool(line[1].strip()))
    blocks = [[number for number, _ in run] for has_text, run in runs if has_text]
    long = [block for block in blocks if len(block) > 1]
    if len(blocks) > 2 and len(long) > len(blocks) / 2:
        raise Unreadable(
            long[0][0],
            "a prompt here may be a line or a paragraph. For a prompt on each line, remove the "
            f"blank lines. For longer ones, write JSONL: {rows.EXAMPLE}",
        )

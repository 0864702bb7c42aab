"""What every reader yields, and the limits that they share."""

import types
from collections.abc import Iterator
from typing import Any, TextIO, cast

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 100
# More than a spreadsheet has rows.
MAX_BLANK_LINES = 2_000_000

EXAMPLE = '{"prompt": "What is 2 + 3?", "answer": "5"}'
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"


class BadRow(Exception):
    """Says what is wrong with a row. Whoever catches it adds the place."""

    def __init__(self, complaint: str, cause: str = "broken") -> None:
        super().__init__(complaint)
        self.cause = cause


class Unreadable(Exception):
    """Says why a file cannot be read from this line on, so that skipping a row is no remedy."""

    def __init__(self, line: int, complaint: str, unit: str = "line") -> None:
        super().__init__(f"{unit} {line}: {complaint}")
        self.line, self.complaint = line, complaint


# A line or row number, and the row's values by column, or what is wrong with it.
Row = tuple[int, dict[str, Any] | BadRow]
# The start of a place, such as "sums.jsonl, line", and a row there.
PlacedRow = tuple[str, Row]


def bounded_lines(file: TextIO, first: int = 1) -> Iterator[str]:
    """The file's lines. One that is too long is refused before it is read whole."""
    number, last_filled = first, first - 1
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Unreadable(number, f"{TOO_LARGE}. Shorten it or remove it.")
        if line.isspace():
            require_few_blank_lines(number, last_filled)
        else:
            last_filled = number
        # Files that were joined keep a byte order mark at each seam.
        yield line.lstrip("\ufeff")
        number += 1


def require_few_blank_lines(number: int, last_filled: int) -> None:
    if number - last_filled > MAX_BLANK_LINES:
        complaint = f"blank lines from here on are over the limit of {MAX_BLANK_LINES:,}"
        raise Unreadable(last_filled + 1, f"{complaint}. Remove them.")


def as_file(lines: Iterator[str]) -> TextIO:
    """Returns as much of a file as `bounded_lines` needs."""
    return cast(TextIO, types.SimpleNamespace(readline=lambda _: next(lines, "")))


def undecodable(text: str) -> BadRow | None:
    """Files are read with `surrogateescape`, so that a wrong byte is found with its line."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return BadRow('this is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in Excel).')
    return None

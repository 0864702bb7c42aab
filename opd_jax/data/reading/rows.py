"""Defines the rows that every reader yields, with the limits and the steps that they share."""

import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO, cast

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 100
# More than a spreadsheet has rows.
MAX_BLANK_LINES = 2_000_000

EXAMPLE = '{"prompt": "What is 2 + 3?", "answer": "5"}'
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"

# The names of each column's classes.
ClassNames = Mapping[str, Sequence[str]]


class BadRow(Exception):
    """Says what is wrong with a row. Whoever catches it adds the place."""

    def __init__(self, complaint: str, cause: str = "broken") -> None:
        super().__init__(complaint)
        self.cause = cause


class UnreadableFile(Exception):
    """Says why a file cannot be read from this line on, so that skipping a row is no remedy."""

    def __init__(self, line: int, complaint: str, unit: str = "line") -> None:
        super().__init__(f"{unit} {line}: {complaint}")
        self.line, self.complaint = line, complaint


# A line or row number, and the row's values by column, or what is wrong with it.
Row = tuple[int, dict[str, Any] | BadRow]
# The start of a place, such as "sums.jsonl, line", and a row there.
PlacedRow = tuple[str, Row]


def bounded_lines(file: TextIO, first: int = 1) -> Iterator[str]:
    """Yields the file's lines. One that is too long is refused before it is read whole."""
    number, last_filled = first, first - 1
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UnreadableFile(number, f"{TOO_LARGE}. Shorten it or remove it.")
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
        raise UnreadableFile(last_filled + 1, f"{complaint}. Remove them.")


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


def class_names_in(features: Mapping[str, Any]) -> ClassNames:
    """Finds the `ClassLabel` columns among the features of `datasets`, in their JSON form."""
    found = {}
    for column, feature in features.items():
        label = feature.get("feature", feature) if isinstance(feature, dict) else feature[0]
        if isinstance(label, dict) and label.get("_type") == "ClassLabel":
            found[column] = label.get("names") or ()
    return found


def with_class_names(found: Iterable[Row], names: ClassNames) -> Iterator[Row]:
    # Classes that are called 0, 1, 2 have no names, and may be positions in a list of choices.
    names = {c: own for c, own in names.items() if list(own) != list(map(str, range(len(own))))}
    if not names:
        return iter(found)
    return ((number, _named_row(row, names)) for number, row in found)


def _named_row(row: dict[str, Any] | BadRow, names: ClassNames) -> dict[str, Any] | BadRow:
    if isinstance(row, BadRow):
        return row
    return row | {
        column: _class_name(row[column], names[column]) for column in names if column in row
    }


def _class_name(label: Any, names: Sequence[str]) -> Any:
    if isinstance(label, list):
        return [_class_name(item, names) for item in label]
    if isinstance(label, str) and label not in names and label.removeprefix("-").isdecimal():
        label = int(label)  # A table's cells are text.
    if type(label) is not int or label >= len(names):
        return label
    # A test split whose labels are withheld has -1.
    return names[label] if label >= 0 else None

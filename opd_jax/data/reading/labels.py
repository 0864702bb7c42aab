"""Gives class labels their names, where a data set stores them as numbers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opd_jax.data.reading.rows import BadRow, Row

# The names of each column's classes.
Names = Mapping[str, Sequence[str]]


def in_features(features: Mapping[str, Any]) -> Names:
    """Finds the `ClassLabel` columns among the features of `datasets`, in their JSON form."""
    found = {}
    for column, feature in features.items():
        label = feature.get("feature", feature) if isinstance(feature, dict) else feature[0]
        if isinstance(label, dict) and label.get("_type") == "ClassLabel":
            found[column] = label.get("names") or ()
    return found


def named(found: Iterable[Row], names: Names) -> Iterator[Row]:
    # Classes that are called 0, 1, 2 have no names, and may be positions in a list of choices.
    names = {c: own for c, own in names.items() if list(own) != list(map(str, range(len(own))))}
    if not names:
        return iter(found)
    return ((number, _named_row(row, names)) for number, row in found)


def _named_row(row: dict[str, Any] | BadRow, names: Names) -> dict[str, Any] | BadRow:
    if isinstance(row, BadRow):
        return row
    return row | {column: _name(row[column], names[column]) for column in names if column in row}


def _name(label: Any, names: Sequence[str]) -> Any:
    if isinstance(label, list):
        return [_name(item, names) for item in label]
    if isinstance(label, str) and label not in names and label.removeprefix("-").isdecimal():
        label = int(label)  # A table's cells are text.
    if type(label) is not int or label >= len(names):
        return label
    # A test split whose labels are withheld has -1.
    return names[label] if label >= 0 else None

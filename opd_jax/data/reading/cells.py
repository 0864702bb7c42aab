"""Lists and objects that were saved in a table's cell, as JSON or as pandas prints them."""

import ast
import json
import re
from typing import Any

# A string that is not closed matches too, or each later quote would start another search.
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?"""
# Strings are matched whole, so that nothing inside them is changed.
_NUMPY = re.compile(
    rf"""(?P<item>{_STRING}|\}})(?P<gap>\s+(?=['"{{]))?|\barray(?=\()|,\s*dtype=\w+(?=\))"""
)
_STRINGS = re.compile(_STRING)


def unpacked(text: str) -> Any:
    """The value that the text spells, or else the text itself. Nothing in it is run."""
    for parse in (json.loads, _printed):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def texts(cell: str) -> list[str] | None:
    """A list of texts, if spelled just as pandas saves one. `[1, 2]` may be a typed interval."""
    if not cell.startswith(("['", '["')):
        return None
    items = unpacked(cell)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return None
    # Typed text fails this: in '\frac', Python would read a form feed.
    return items if _STRINGS.findall(cell) == list(map(repr, items)) else None


def _printed(text: str) -> Any:
    """numpy leaves out the commas of an outer array, and wraps an inner one in `array(...)`."""
    python = _NUMPY.sub(lambda m: (m["item"] or "") + ("," if m["gap"] else ""), text)
    return ast.literal_eval(python.strip())

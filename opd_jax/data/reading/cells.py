"""Converts between a cell's text and the list or object that JSON or pandas saved in it."""

import ast
import json
import re
from typing import Any

from opd_jax.grading.references import spelled

# A string that is not closed matches too, or each later quote would start another search.
_STRING = r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?"""
# Strings are matched whole, so that nothing inside them is changed.
_NUMPY = re.compile(
    rf"""(?P<item>{_STRING}|\}})(?P<gap>\s+(?=['"{{]))?|\barray(?=\()|,\s*dtype=\w+(?=\))"""
)
_STRINGS = re.compile(_STRING)


def unpacked(text: str) -> Any:
    """Returns the value that the text spells, or else the text itself. Nothing in it is run."""
    for parse in (json.loads, _printed):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def unpacked_collection(value: Any) -> Any:
    """Unpacks a text that starts as a list or an object, and returns any other value as it is."""
    is_packed = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return unpacked(value) if is_packed else value


def texts(cell: str) -> list[str] | None:
    """Returns a list of texts, if spelled just as pandas saves one. `[1, 2]` may be an interval."""
    if not cell.startswith(("['", '["')):
        return None
    items = unpacked(cell)
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return None
    # Typed text fails this: in '\frac', Python would read a form feed.
    return items if _STRINGS.findall(cell) == list(map(repr, items)) else None


def whole_text(value: Any) -> str:
    """Returns a value as text, which is empty if there is none. A list has a line for each item."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(whole_text, value)))
    if isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str):
        return value["content"]
    return spelled(value) or ""


def _printed(text: str) -> Any:
    """numpy leaves out the commas of an outer array, and wraps an inner one in `array(...)`."""
    python = _NUMPY.sub(lambda m: (m["item"] or "") + ("," if m["gap"] else ""), text)
    return ast.literal_eval(python.strip())

"""The final answer in a row's reference, as text."""

import json
import math
import re
from typing import Any

_LAST_LINE = re.compile(r"(?:(?<!#)####(?!#)|^(?:Final )?Answer:)\s*(\S.*)", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")


class TypedNumber(float):
    """A JSON number that remembers its spelling, such as 2.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def final_answer(reference: Any, *, worked: bool = False) -> str | None:
    """What `####`, `Answer:` or a box marks, or else the whole reference. None if it is empty.

    A `worked` solution may box steps on its way, so its last box counts. In an answer, several
    boxes are several parts, and it stays whole.
    """
    if not isinstance(reference, str):
        return spelled(reference)
    text = reference.strip()
    if ("#" in text or ":" in text) and (marked := _LAST_LINE.search(text.rpartition("\n")[2])):
        text = marked[1]
    if "\\" in text and (boxes := list(_BOX.finditer(text))) and (worked or len(boxes) == 1):
        text = _until_closed(text, boxes[-1].end()) or text
    return text or None


def _until_closed(text: str, start: int) -> str:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()].strip()
    return ""


def spelled(value: Any) -> str | None:
    if isinstance(value, TypedNumber):
        return value.text
    if isinstance(value, float):
        # pandas writes a missing answer as NaN, and then the column's whole numbers as floats.
        return None if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, list):
        return ", ".join(filter(None, map(final_answer, value))) or None
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)

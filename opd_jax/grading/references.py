"""Finds the final answer in a row's reference, as text."""

import json
import math
import re
from typing import Any

from opd_jax.grading import boxes

_LAST_LINE = re.compile(r"(?:(?<!#)####(?!#)|^(?:Final )?Answer:)\s*(\S.*)", re.IGNORECASE)


class TypedNumber(float):
    """Remembers the spelling of a JSON number, such as 2.50."""

    def __init__(self, text: str) -> None:
        self.text = text


class DecimalComma(str):
    """Marks a cell such as `2,5`, from a table in which the comma is the decimal sign."""

    __slots__ = ()


def final_answer(reference: Any, *, worked: bool = False) -> str | None:
    """Returns what `####`, `Answer:` or a box marks, or else the whole reference, if there is any.

    A `worked` solution may box steps on its way, so its last box counts, with any that stand side
    by side with it. An answer with several boxes stays whole.
    """
    if not isinstance(reference, str):
        return spelled(reference)
    text = reference.strip()
    if isinstance(reference, DecimalComma):
        return re.sub(r"(?<=\d)[. \xa0\u202f](?=\d)", "", text).replace(",", ".")
    if ("#" in text or ":" in text) and (marked := _LAST_LINE.search(text.rpartition("\n")[2])):
        text = marked[1]
    if "\\" in text and (run := boxes.side_by_side(text)):
        is_only = next(boxes.last_first(text[: run[-1].start]), None) is None
        text = boxes.joined(text, run).text if worked or is_only else text
    return text or None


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

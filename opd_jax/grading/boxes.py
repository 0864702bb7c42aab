"""Finds what `\\boxed{}` holds in a response or a solution, in time linear in its length."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(-?\d+(?:\.\d+)?|[A-Za-z]\b))")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
# What stands between the items of a list, and the name of the next one, as in `y =`.
_SEPARATORS = re.compile(
    r"(?:[\s,;.$~}]|and|or|\\(?:[,;: ()\[\]]|q?quad|text\{))*+(?:[^\s=]{1,12} ?= ?)?"
)


class Box(NamedTuple):
    start: int
    end: int
    text: str


def last_first(text: str) -> Iterator[Box]:
    """Yields the boxes. It skips those that never close, and empty ones, which echo a prompt."""
    limit = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content = box[1] or _up_to_closing_brace(text, box.end(), limit)
        if content.strip():
            end = box.end() if box[1] else box.end() + len(content) + 1
            yield Box(box.start(), end, content.strip())
        limit = box.start()


def side_by_side(text: str) -> list[Box]:
    """Returns the last box and those that only separators part from it, in the text's order."""
    run: list[Box] = []
    for box in last_first(text):
        if run and not _SEPARATORS.fullmatch(text, box.end, run[-1].start):
            break
        run.append(box)
    # An answer that is boxed twice is no list.
    return run[:1] if len({box.text for box in run}) == 1 else run[::-1]


def joined(text: str, run: list[Box]) -> Box:
    """Returns several boxes as one list. Those that "or" parts are still alternatives."""
    separator = " or " if re.search(r"\bor\b", text[run[0].end : run[-1].start]) else ", "
    return Box(run[0].start, run[-1].end, separator.join(box.text for box in run))


def without_stray_braces(text: str) -> str:
    """Drops the closing braces of groups that opened before the text."""
    depth, start, kept = 0, 0, []
    for token in _BRACE_OR_ESCAPE.finditer(text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth < 0:
            kept.append(text[start : token.start()])
            depth, start = 0, token.end()
    return "".join(kept) + text[start:]


def _up_to_closing_brace(text: str, start: int, end: int) -> str:
    depth = 1
    for token in _BRACE_OR_ESCAPE.finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[start : token.start()]
    return ""

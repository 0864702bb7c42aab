r"""Finds LaTeX that was typed into JSON with one backslash: `\frac` reads as a form feed and `rac`.

Honest text has tabs and newlines too, so a command counts only where what is left of it could not
start a line or a cell.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from opd_jax.data.reading import choices
from opd_jax.data.reading.layout import Layout, column_name
from opd_jax.data.reading.rows import BadRow

FIX = "Write each backslash twice, as in \\\\frac, or save the file with a JSON library."

_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
# What is left of a command, by the character that its backslash and first letter become.
_SURE = {
    "\b": "[a-z]+",
    "\f": "rac|orall|box|lat|rown",
    "\n": "abla|otin|ewline|onumber|oindent|[lg]eq|subseteq",
    "\r": "ight(?:arrow|leftharpoons)?|angle|ceil|floor|[vV]ert|brace|ho",
    "\t": (
        r"imes|heta|ilde|riangle[a-z]*|herefore|(?:frac|binom)(?= ?\{|\d\d)"
        r"|ext(?:bf|it|rm|tt|s[cf]|style|normal|dollar)"
    ),
}
# These could be words or variables.
_UNSURE = {"\n": "eq?|u|eg|ot|i|mid|parallel|exists", "\r": "m", "\t": "o|op|au|anh?|ext|ag"}


def _commands(rests: dict[str, str], spell: Callable[[str], str] = str) -> str:
    either = "|".join(f"{spell(first)}(?:{rest})" for first, rest in rests.items())
    return f"(?:{either})(?![A-Za-z])"


_TYPED = "|".join(_commands(rests, _LETTERS.__getitem__) for rests in (_SURE, _UNSURE))
# Finds, in a row's JSON text, a command after an odd number of backslashes.
SUSPECT = re.compile(rf"\\(?<!\\\\)(?:\\\\)*+(?:{_TYPED})")
_COMMAND = re.compile(f"(?P<sure>{_commands(_SURE)})|{_commands(_UNSURE)}")
_REACH = 80
_MATH_OPENS = re.compile(r"(?:(?<![\w$])\$|\\\()(?![ \n])[^$\n]*\Z")
_MATH_CLOSES = re.compile(r"[^$\n]*(?:(?<!\s)\$(?![\w${(])|\\\))")
_ARGUMENT = re.compile(r"\text\{|\tag\{|\rm\{")
# As in `x \neq 0`. A line that starts with `eq` goes on as `eq = ...` or `eq1: ...`.
_RELATION = re.compile(
    r"(?<![^\W\d_]{2})(?:(?<=[\w)}])\neq |(?<=[\w)}] )(?:\neq ?|\ne |\to ))"
    r"-?(?:\d+|[a-z]|\\[a-z]+)(?!\w|\s*[:=])"
)


def lost_command(row: dict[str, Any], layout: Layout) -> BadRow | None:
    """Looks in the columns that are in use."""
    options = choices.spread_over(row)
    for column in (name for name in row if layout.uses(column_name(name)) or name in options):
        for text in _texts(row[column]):
            for found in _COMMAND.finditer(text):
                if found["sure"] or _is_in_formula(text, *found.span()):
                    return _complaint(column, found[0], layout)
    return None


def _complaint(column: str, as_read: str, layout: Layout) -> BadRow:
    escape, fix = "\\" + _LETTERS[as_read[0]], FIX
    if layout.section == "data":  # A benchmark's rows cannot be skipped.
        fix += " To leave such rows out, set data.skip_broken_rows=True."
    return BadRow(
        f'"{column}" has {escape}{as_read[1:]} with one backslash, and JSON reads {escape} as a '
        f"control character. {fix}"
    )


def _is_in_formula(text: str, start: int, end: int) -> bool:
    if _ARGUMENT.match(text, start) or _RELATION.match(text, start):
        return True
    opens = _MATH_OPENS.search(text, max(0, start - _REACH), start)
    return bool(opens and _MATH_CLOSES.match(text, end, end + _REACH))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)

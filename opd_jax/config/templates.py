"""Finds the places in a template, such as `{problem}`, and fills them."""

import functools
import re
from collections.abc import Mapping

from opd_jax.config import schema
from opd_jax.errors import UnusableTemplate, suggestion

# Each of these stands for the problem's text.
PROBLEM = ("problem", "prompt", "question")
PRIVILEGED = "privileged"
# These are places even where their braces could belong to LaTeX.
_ALWAYS_PLACES = {*PROBLEM, PRIVILEGED}.union(*schema.WRITER_TEMPLATES.values())

# The alternatives before the last take the braces that belong to LaTeX, or are doubled.
_OWN_BRACES = re.compile(
    r"\\[A-Za-z]{2,}\*?(?:\[[^\]]*\])?(?:\{[^{}]*\})+|[\\^_]\{|\{\{|(?P<place>\{(?=\w))"
)
_BRACES = re.compile(r"\{([^{}]+)\}")
_NAME = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)*")


@functools.lru_cache
def _pieces(template: str) -> tuple[str, ...]:
    """Splits a template into text, a place's name, text, and so on."""
    starts = {match.start() for match in _OWN_BRACES.finditer(template) if match["place"]}
    pieces, done = [], 0
    for match in _BRACES.finditer(template):
        if match.start() in starts or match[1] in _ALWAYS_PLACES:
            pieces += [template[done : match.start()], match[1]]
            done = match.end()
    return (*pieces, template[done:])


def places(template: str) -> tuple[str, ...]:
    """Returns all that may name a column, in order and with repeats."""
    return _pieces(template)[1::2]


def names(template: str) -> list[str]:
    """Returns the places that something must fill. Others, such as `{x+1}`, may stay text."""
    return [place for place in dict.fromkeys(places(template)) if _NAME.fullmatch(place)]


def fill(template: str, problem: str, fields: Mapping[str, str]) -> str:
    """Fills each place once, so that braces in the values stay text."""
    pieces, values = list(_pieces(template)), dict.fromkeys(PROBLEM, problem) | dict(fields)
    pieces[1::2] = [values.get(place, f"{{{place}}}") for place in pieces[1::2]]
    return "".join(pieces)


def check_placeholders(settings: schema.Settings) -> None:
    """Refuses a place that nothing fills, which a model would read as it is written.

    Templates that name columns are checked with the data.
    This is no part of `validation`, since a stored config must open whatever its templates say.
    """
    known = (*PROBLEM, PRIVILEGED, *settings.data.privileged_columns)
    fix = "If it is a column that only the teacher may read, list it in data.privileged_key. "
    _check_filled("teacher.template", settings.teacher.template, known, fix)
    for key, filled in schema.WRITERS[settings.responses.writer].templates.items():
        _check_filled(f"responses.{key}", getattr(settings.responses, key), filled)


def _check_filled(key: str, template: str, known: tuple[str, ...], fix: str = "") -> None:
    for name in names(template):
        if name not in known:
            nearest = suggestion(f"{{{name}}}", [f"{{{other}}}" for other in known])
            raise UnusableTemplate(
                f"{key} has {{{name}}}, and nothing fills it. {nearest} {fix}"
                f"To keep it as text, write {{ {name} }}."
            )

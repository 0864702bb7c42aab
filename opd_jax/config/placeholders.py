"""This finds placeholders that nothing fills, which a model would read as they are written."""

import re

from opd_jax.config import schema, validation
from opd_jax.errors import UnusableTemplate, suggestion

# The alternatives before the last take the braces that belong to LaTeX, or are doubled.
_BRACES = re.compile(
    r"\\[A-Za-z]{2,}\*?(?:\[[^\]]*\])?(?:\{[^{}]*\})+|[\\^_]\{|\{\{|(?P<place>\{[^\W\d]\w*\})"
)


def check(settings: schema.Settings) -> None:
    """Refuses a task whose templates have one.

    It is no part of `validation`, since a stored config must open whatever its templates say.
    """
    known = schema.PLACEHOLDERS
    _check("data.template", settings.data.template, known)
    _check("teacher.template", settings.teacher.template, (*known, "{privileged}"))
    _check("eval.template", settings.eval.template, known)
    for name in settings.eval.per_source:
        template = validation.source_settings(settings.eval, name).template
        _check(f"eval.per_source.{name}.template", template, known)
    if settings.responses.writer == "rewrite":
        template = settings.responses.rewrite_template
        _check("responses.rewrite_template", template, ("{problem}", "{draft}"))


def _check(key: str, template: str, known: tuple[str, ...]) -> None:
    for match in _BRACES.finditer(template):
        if (place := match["place"]) and place not in known:
            raise UnusableTemplate(
                f"{key} has {place}, and nothing fills it. {suggestion(place, known)} "
                f"To keep it as text, write {{ {place[1:-1]} }}."
            )

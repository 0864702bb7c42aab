"""Makes rows of a data file that `loading.load` reads back as their problem and response."""

import logging
from typing import Any

from opd_jax.config import templates
from opd_jax.config.schema import Data
from opd_jax.data.problem import Problem
from opd_jax.data.reading import choices, columns, conversations, questions
from opd_jax.data.reading.columns import PROMPT_OR_STEM, column_name

_log = logging.getLogger(__name__)

# The written prompt and response take the place of these.
_REPLACED = {*PROMPT_OR_STEM, *columns.RESPONSE, *columns.REASONING, *questions.PART_COLUMNS}


class ResponseRows:
    """Columns also go by their names in `settings`, so that the same config reads them.

    A row keeps its other columns. With `whole_references`, which a user's own grader reads, the
    answer is the reference as the data had it.
    """

    def __init__(self, settings: Data, whole_references: bool = False) -> None:
        self._whole_references = whole_references
        self._prompt = _written_name("prompt", settings.prompt_key)
        self._answer = _written_name("answer", settings.answer_key)
        self._privileged = {k: _written_name("privileged", k) for k in settings.privileged_columns}
        named = map(column_name, templates.places(settings.template))
        self._named = columns.outermost(named)
        self._replaced = (_REPLACED | {column_name(settings.response_key)}) - self._named

    def __call__(self, problem: Problem, response: str) -> dict[str, Any]:
        """The prompt is without `data.template`, which wraps it again when it is read."""
        # Options and context that the template places stay in their columns.
        fields = problem.fields or {}
        own = [name for name in fields if column_name(name) in (self._prompt, *templates.PROBLEM)]
        text = fields[own[0]] if len(own) == 1 else problem.text
        messages = list(problem.asking(text).messages)
        if problem.started_reply:
            messages[-1] = messages[-1] | {"prefix": True}
        is_plain = messages == [{"role": "user", "content": text}]
        prompt = text if is_plain and _stays_text(text) else messages
        reply = response if _stays_text(response) else [{"role": "assistant", "content": response}]
        answer = problem.reference if self._whole_references else problem.answer
        row = {"prompt": prompt, "response": reply, "answer": answer}
        row |= {self._prompt: prompt, self._answer: answer}
        placed = [
            name for name in fields if column_name(name) in PROMPT_OR_STEM and name not in own
        ]
        row = {name: fields[name] for name in placed + own * (len(own) > 1)} | row
        for key, name in self._privileged.items():
            row[name] = (problem.privileged_fields or {}).get(key, problem.privileged)
        kwargs = dict(problem.template_kwargs or {})
        own_arguments = {"tools": kwargs.pop("tools", None), questions.KWARGS: kwargs}
        row |= {name: value for name, value in own_arguments.items() if value}
        replaced = self._replaced | set(map(column_name, row))
        if not (spread := set(map(column_name, choices.spread_over(problem.row)))) & self._named:
            replaced |= spread
        return row | {k: v for k, v in problem.row.items() if column_name(k) not in replaced}


def _written_name(column: str, key: str) -> str:
    name = column_name(key) or column
    if name == column or name not in ("prompt", "response"):
        return name
    _log.warning(
        "data.%s_key is %s, a column that the written file uses for something else. "
        "To train on the file, set data.%s_key=%s.",
        *(column, name, column, column),
    )
    return column


def _stays_text(text: str) -> bool:
    return not conversations.starts_as_objects(text)

"""Rows of a data file that `sources.load` reads back as the problem and the response they hold."""

import logging
from typing import Any

from opd_jax.config.data import Data
from opd_jax.tasks.problem import Problem, last_user_turn
from opd_jax.tasks.reading import conversations
from opd_jax.tasks.reading.layout import column_name

_log = logging.getLogger(__name__)


class ResponseRows:
    """Columns also go by their names in `settings`, so that the same config reads them."""

    def __init__(self, settings: Data) -> None:
        self._names = {"prompt": "prompt", "answer": "answer", "privileged": "privileged"}
        for column in self._names:
            name = column_name(getattr(settings, f"{column}_key")) or column
            if name != column and name in ("prompt", "response"):
                _log.warning(
                    "data.%s_key is %s, a column that the written file uses for something else. "
                    "To train on the file, set data.%s_key=%s.",
                    *(column, name, column, column),
                )
            else:
                self._names[column] = name

    def __call__(self, problem: Problem, response: str) -> dict[str, Any]:
        """The prompt is without `data.template`, which wraps it again when it is read."""
        messages, last = list(problem.messages), last_user_turn(problem.messages)
        messages[last] = messages[last] | {"content": problem.text}
        is_plain = messages == [{"role": "user", "content": problem.text}]
        prompt = problem.text if is_plain and _stays_text(problem.text) else messages
        reply = response if _stays_text(response) else [{"role": "assistant", "content": response}]
        row = {"prompt": prompt, "response": reply, "answer": problem.answer}
        row |= {self._names["prompt"]: prompt, self._names["answer"]: problem.answer}
        if problem.privileged is not None:
            row[self._names["privileged"]] = problem.privileged
        return row


def _stays_text(text: str) -> bool:
    return not conversations.starts_as_objects(text)

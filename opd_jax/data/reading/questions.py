"""Puts a row's parts together as a prompt, and sees to it that none is dropped in silence."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opd_jax.config import templates
from opd_jax.config.schema import Data
from opd_jax.data import instructions
from opd_jax.data.problem import Message, last_user_turn
from opd_jax.data.reading import cells, choices, columns, parts
from opd_jax.data.reading.columns import column_name
from opd_jax.data.reading.replies import whole_text
from opd_jax.data.reading.rows import BadRow
from opd_jax.errors import UnusableTemplate, suggestion

_log = logging.getLogger(__name__)


class Question(NamedTuple):
    messages: list[Message]
    # What the row gives the template's places.
    fields: dict[str, str]
    options: choices.Options | None = None
    option_columns: Sequence[str] = ()


class Questions:
    """`section` is that of the settings which messages name."""

    def __init__(self, settings: Data, section: str) -> None:
        self._source, self._section = settings.source, section
        self._instructions = instructions.chosen(settings)
        places = dict.fromkeys(templates.places(settings.template))
        self._own = [place for place in places if place in templates.PROBLEM]
        self._places = [place for place in places if place not in self._own]
        self._required = [n for n in templates.names(settings.template) if n in self._places]
        self._unfilled = set(self._required)
        self._pointed_out: set[str] = set()
        self._columns_seen: dict[str, None] = {}
        self.has_template_columns = bool(self._places) or len(self._own) > 1
        # A template without `{problem}` may make the whole prompt of other columns.
        self.template_keys = [] if self._own else list(map(column_name, self._places))

    def named_in(self, names: Sequence[str]) -> dict[str, list[columns.Place]]:
        """Returns where rows with these columns keep what the template's places name."""
        self._columns_seen |= dict.fromkeys(names)
        # Where the problem has several of its names, as in "{problem} {question}", they differ.
        places = self._places + self._own * (len(self._own) > 1)
        return {p: found for p in places if (found := columns.find([column_name(p)], names))}

    def fields(
        self, row: Mapping[str, Any], named: Mapping[str, list[columns.Place]]
    ) -> dict[str, str]:
        fields = dict.fromkeys(self._required, "")
        for name, places in named.items():
            value = columns.first_value(row, places)
            if value is not None or not places[0].path:
                self._unfilled.discard(name)
            value = (cells.texts(value) or value) if isinstance(value, str) else value
            is_options = not isinstance(value, str) or column_name(name) in choices.LISTS
            options = choices.options_in(value, column_name(name)) if is_options else None
            fields[name] = options.lines if options else whole_text(value)
        return fields

    def whole(
        self,
        row: Mapping[str, Any],
        messages: list[Message],
        prompt_column: str,
        found: parts.Parts,
        named: Mapping[str, list[columns.Place]],
    ) -> Question:
        """Adds the row's other parts to its messages.

        The messages get every part, so that a problem is recognised under any template. A part
        that the template places itself is left out of the text that fills `{problem}`.
        """
        messages = instructions.strip_messages(messages, self._instructions)
        last = last_user_turn(messages)
        first = next(n for n, message in enumerate(messages) if message["role"] == "user")
        question = messages[last]["content"]
        before, after = found.before(row, messages[: last + 1]), found.after(row, question)
        option_columns, options = found.options(row, question)
        if options and not options.are_listed_in(question):
            after[option_columns[0]] = options.lines
        taken = {place.column for places in named.values() for place in places if not place.path}

        fields = self.fields(row, named)
        if first != last:
            messages[first] = _around(messages[first], before, {})
        around = before if first == last else {}, after
        own = [name for name, places in named.items() if places[0].column == prompt_column]
        if self.template_keys and not own and not _is_made_of(question, fields.values()):
            raise BadRow(
                f'{self._section}.template has no place for "{prompt_column}". Add {{problem}} to '
                "it, or list that column in data.ignore_columns."
            )
        if taken:
            rest = [{c: text for c, text in side.items() if c not in taken} for side in around]
            text: str = _around(messages[last], *rest)["content"]
            fields = dict.fromkeys(self._own, text) | fields | dict.fromkeys(own, text)
        messages[last] = _around(messages[last], *around)
        messages = found.opening({**row, **dict.fromkeys(taken)}, messages) + messages
        read = {*taken, *before, *after, *(option_columns if options else ())}
        for name in found.expected:
            if name not in read and parts.is_missing(row[name], messages):
                raise BadRow(self._unread(name, "is part of the question"), "unread column")
        return Question(messages, fields, options, option_columns if options else ())

    def point_out(self, others: Mapping[str, Any], messages: list[Message]) -> None:
        """Warns once of each unread column that may be part of the question."""
        for name, value in others.items():
            is_new = name not in self._pointed_out and parts.may_be_of_the_question(name, value)
            if is_new and parts.is_missing(value, messages):
                self._pointed_out.add(name)
                _log.warning(
                    "In %s, %s", self._source, self._unread(name, "may be part of the question")
                )

    def require_filled(self) -> None:
        """Refuses a template that names a column which no row had."""
        for name in sorted(self._unfilled):
            known = [f"{{{column}}}" for column in dict.fromkeys(["problem", *self._columns_seen])]
            raise UnusableTemplate(
                f"{self._section}.template has {{{name}}}, and no row of {self._source} has that "
                f"column. {suggestion(f'{{{name}}}', known)} "
                f"To keep it as text, write {{ {name} }}."
            )

    def _unread(self, name: str, verdict: str) -> str:
        problem = "question" if column_name(name) == "problem" else "problem"
        return (
            f'the column "{name}" {verdict}, and the prompt lacks it. To use it, give it a place: '
            f"{self._section}.template='{{{name}}} {{{problem}}}'. To do without it, set "
            f"{self._section}.ignore_columns=\"('{name}',)\"."
        )


def _is_made_of(text: str, pieces: Iterable[str]) -> bool:
    for piece in sorted(pieces, key=len, reverse=True):
        text = text.replace(piece, "")
    return not text.strip()


def _around(message: Message, before: Mapping[str, str], after: Mapping[str, str]) -> Message:
    texts = [*before.values(), message["content"], *after.values()]
    return message | {"content": "\n\n".join(texts)}

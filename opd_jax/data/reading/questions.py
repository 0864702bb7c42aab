"""Puts a row's parts together as a prompt, and sees to it that none is dropped in silence."""

import dataclasses
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opd_jax.config import templates
from opd_jax.config.schema import Data
from opd_jax.data import instructions
from opd_jax.data.problem import Message, last_user_turn
from opd_jax.data.reading import cells, choices, columns, conversations
from opd_jax.data.reading.cells import whole_text
from opd_jax.data.reading.columns import Place, column_name, first_value
from opd_jax.data.reading.rows import BadRow
from opd_jax.errors import UnusableTemplate, suggestion

_log = logging.getLogger(__name__)

Row = Mapping[str, Any]

KWARGS, HISTORY, INPUT = "chat_template_kwargs", "history", "input"
# Every column that this module may read, but for those with one option each.
PART_COLUMNS = (*columns.SYSTEM, *columns.CONTEXT, *columns.TOOLS, *choices.LISTS, KWARGS, HISTORY)

# Columns of these names are part of the question, so one that has no place stops the run.
_OF_THE_QUESTION = re.compile(
    r"(context|passage|paragraph|article|story|document|table|image|premise|hypothes[ie]s|input"
    r"|choice|option|alternative|starter_code|(pre|post)_text)s?[ _]?\d*"
)
# A name with one of these words describes a problem, or holds what follows from it.
_ABOUT_THE_QUESTION = re.compile(
    r"(?<![a-z])(u?u?id|idx|index|name|title|source|src|url|link|date|split|subject|topic|domain"
    r"|(sub)?field|categor(y|ies)|level|difficulty|type|tag|keyword|label|skill|license|author"
    r"|model|meta(data)?|note|comment|dataset|task|answer|solution|rationale|explanation|cot"
    r"|reason(ing)?|thinking|response|output|completion|generation|chosen|rejected|target|test"
    r"|truth|reference|equation|formula|message|conversation|extracted|status)s?(?![a-z])"
)
_PROSE_WORDS = 3
# `apply_chat_template` would take these for itself, and `chat_template` is a program.
_NOT_FOR_A_ROW = re.compile(
    r"chat_template|conversation|messages|add_generation_prompt|continue_final_message|tokenize.*"
    r"|padding|truncation|max_length|return_.*|self"
)


@dataclasses.dataclass(frozen=True)
class Parts:
    """Says where the rows that have the same columns keep the other parts of their prompt."""

    system: list[Place]
    history: list[Place]
    context: list[Place]
    input: list[Place]
    option_lists: list[Place]
    option_columns: list[str]
    tools: list[Place]
    kwargs: list[Place]
    # The columns that belong to the question by their names, whether or not they are read.
    expected: list[str]

    @classmethod
    def among(cls, names: Collection[str], prompt_key: str) -> "Parts":
        if prompt_key == "prompt":
            # Beside a writing prompt, a story is the response.
            names = [name for name in names if column_name(name) != "story"]
        return cls(
            columns.find(columns.SYSTEM, names),
            columns.find([HISTORY], names),
            columns.find(columns.CONTEXT, names),
            columns.find([INPUT] * (prompt_key == "instruction"), names),
            columns.find(choices.LISTS, names),
            choices.spread_over(names),
            columns.find(columns.TOOLS, names),
            columns.find([KWARGS], names),
            [name for name in names if _OF_THE_QUESTION.fullmatch(column_name(name))],
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def opening(self, row: Row, messages: list[Message]) -> list[Message]:
        """Returns what goes before the prompt's own messages: the system prompt, then history."""
        earlier: list[Message] = []
        if len(messages) == 1 and (history := first_value(row, self.history)) is not None:
            earlier = conversations.history(history)
        system = whole_text(first_value(row, self.system))
        if system and not _is_within(system, messages[:1]) and not _has_system(earlier or messages):
            earlier.insert(0, {"role": "system", "content": system})
        return earlier

    def before(self, row: Row, messages: list[Message]) -> dict[str, str]:
        """Returns the context by column, unless the prompt has it already."""
        found = {}
        for place in self.context:
            text = _paragraphs(place.value(row))
            # Beside the bare question, some data sets keep it again inside an instruction.
            repeats = place.key == "instruction" and _is_long_and_in(messages[-1]["content"], text)
            if text and not repeats and not _is_within(text, messages):
                found[place.column] = text
        return found

    def options(self, row: Row, question: str) -> tuple[Sequence[str], choices.Options | None]:
        """Returns the options, and the columns that hold them."""
        for place in self.option_lists:
            if options := choices.options_in(place.value(row), place.key):
                return [place.column], options
        if not self.option_columns:
            return (), None
        return self.option_columns, choices.options_across(row, self.option_columns, question)

    def after(self, row: Row, question: str) -> dict[str, str]:
        """Returns Alpaca's input, and options that are written out as one text, by column."""
        found = {}
        for place in self.input:
            text = whole_text(place.value(row))
            if text.strip() and not f"\n{question}".endswith(f"\n{text}"):
                found[place.column] = text
        for place in self.option_lists:
            value = place.value(row)
            is_text = isinstance(value, str) and not value.lstrip().startswith(("[", "{"))
            if is_text and value.strip() not in question:
                found[place.column] = value
        return found

    def template_kwargs(self, row: Row) -> dict[str, Any] | None:
        if not (self.kwargs or self.tools):
            return None
        kwargs = cells.unpacked_collection(first_value(row, self.kwargs)) or {}
        if not isinstance(kwargs, dict):
            raise BadRow(f'"{KWARGS}" must be an object, such as {{"enable_thinking": false}}.')
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        if refused := [name for name in kwargs if _NOT_FOR_A_ROW.fullmatch(str(name))]:
            raise BadRow(f'"{KWARGS}" sets {refused[0]}, which a row may not. Remove it.')
        if not isinstance(kwargs.get("enable_thinking", False), bool):
            raise BadRow(f'"{KWARGS}" must set enable_thinking to true or false, without quotes.')
        if tools := cells.unpacked_collection(first_value(row, self.tools)):
            tools = (
                list(map(cells.unpacked_collection, tools)) if isinstance(tools, list) else [tools]
            )
            if not all(isinstance(tool, dict) for tool in tools):
                raise BadRow(
                    f'"{self.tools[0].column}" must be a list of JSON schemas, one for each tool. '
                    "To leave it out, list it in data.ignore_columns."
                )
            kwargs["tools"] = tools
        return kwargs or None


class WholeQuestion(NamedTuple):
    messages: list[Message]
    # What the row gives the template's places.
    fields: dict[str, str]
    options: choices.Options | None = None
    option_columns: Sequence[str] = ()


class QuestionBuilder:
    """Builds whole questions from rows. Messages name the settings of `section`."""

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

    def named_in(self, names: Sequence[str]) -> dict[str, list[Place]]:
        """Returns where rows with these columns keep what the template's places name."""
        self._columns_seen |= dict.fromkeys(names)
        # Where the problem has several of its names, as in "{problem} {question}", they differ.
        places = self._places + self._own * (len(self._own) > 1)
        return {p: found for p in places if (found := columns.find([column_name(p)], names))}

    def fields(self, row: Row, named: Mapping[str, list[Place]]) -> dict[str, str]:
        fields = dict.fromkeys(self._required, "")
        for name, places in named.items():
            value = first_value(row, places)
            if value is not None or not places[0].path:
                self._unfilled.discard(name)
            value = (cells.texts(value) or value) if isinstance(value, str) else value
            is_options = not isinstance(value, str) or column_name(name) in choices.LISTS
            options = choices.options_in(value, column_name(name)) if is_options else None
            fields[name] = options.lines if options else whole_text(value)
        return fields

    def whole(
        self,
        row: Row,
        messages: list[Message],
        prompt_column: str,
        found: Parts,
        named: Mapping[str, list[Place]],
    ) -> WholeQuestion:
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
            if name not in read and _is_missing(row[name], messages):
                raise BadRow(self._unread(name, "is part of the question"), "unread column")
        return WholeQuestion(messages, fields, options, option_columns if options else ())

    def point_out(self, others: Mapping[str, Any], messages: list[Message]) -> None:
        """Warns once of each unread column that may be part of the question."""
        for name, value in others.items():
            is_new = name not in self._pointed_out and _may_be_of_the_question(name, value)
            if is_new and _is_missing(value, messages):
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


def _is_within(text: str, messages: Iterable[Message]) -> bool:
    """Tells whether a message has these words, whatever the spaces and the letter case."""
    words = f" {' '.join(text.casefold().split())} "
    return any(words in f" {' '.join(m['content'].casefold().split())} " for m in messages)


def _is_missing(value: Any, messages: list[Message]) -> bool:
    """Tells whether a column has something that the prompt lacks."""
    value = cells.unpacked_collection(value)
    if not isinstance(value, str | list | dict):
        return False
    items = value if isinstance(value, list) else [value]
    texts = ("".join(whole_text(item).casefold().split()) for item in items)
    prompt = "".join("".join(message["content"] for message in messages).casefold().split())
    return not columns.is_empty(value) and any(text not in prompt for text in texts)


def _may_be_of_the_question(name: str, value: Any) -> bool:
    """Tells whether a column holds sentences or a list of texts, and is no known metadata."""
    if _ABOUT_THE_QUESTION.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
        return False
    if column_name(name) in columns.PROMPT:
        return isinstance(value, str)
    if isinstance(value, list):
        return len(value) > 1 and all(isinstance(item, str) for item in value)
    return isinstance(value, str) and len(value.split(None, _PROSE_WORDS)) >= _PROSE_WORDS


def _has_system(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "developer")


def _is_long_and_in(question: str, text: str) -> bool:
    return len(question.split()) >= _PROSE_WORDS and question.strip() in text


def _paragraphs(value: Any) -> str:
    """Returns "" for anything but text or a list of texts."""
    if isinstance(value, str):
        value = cells.texts(value) or [value]
    is_text = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return "\n\n".join(filter(str.strip, value)) if is_text else ""

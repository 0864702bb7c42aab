"""The parts of a prompt that a row keeps in columns of their own."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from opd_jax.data.problem import Message
from opd_jax.data.reading import cells, choices, columns, conversations
from opd_jax.data.reading.columns import Place, first_value
from opd_jax.data.reading.replies import whole_text
from opd_jax.data.reading.rows import BadRow

Row = Mapping[str, Any]

KWARGS, HISTORY, INPUT = "chat_template_kwargs", "history", "input"
# Every column that this module may read, but for those with one option each.
COLUMNS = (*columns.SYSTEM, *columns.CONTEXT, *columns.TOOLS, *choices.LISTS, KWARGS, HISTORY)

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
    """Where the rows that have the same columns keep them."""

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
            names = [name for name in names if columns.column_name(name) != "story"]
        return cls(
            columns.find(columns.SYSTEM, names),
            columns.find([HISTORY], names),
            columns.find(columns.CONTEXT, names),
            columns.find([INPUT] * (prompt_key == "instruction"), names),
            columns.find(choices.LISTS, names),
            choices.spread_over(names),
            columns.find(columns.TOOLS, names),
            columns.find([KWARGS], names),
            [name for name in names if _OF_THE_QUESTION.fullmatch(columns.column_name(name))],
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def opening(self, row: Row, messages: list[Message]) -> list[Message]:
        """Returns what goes before the prompt's own messages: the system prompt, then history."""
        earlier: list[Message] = []
        if len(messages) == 1 and (history := first_value(row, self.history)) is not None:
            earlier = conversations.history(history)
        system = whole_text(first_value(row, self.system))
        if system and not is_within(system, messages[:1]) and not _has_system(earlier or messages):
            earlier.insert(0, {"role": "system", "content": system})
        return earlier

    def before(self, row: Row, messages: list[Message]) -> dict[str, str]:
        """Returns the context by column, unless the prompt has it already."""
        found = {}
        for place in self.context:
            text = _paragraphs(place.value(row))
            # Beside the bare question, some data sets keep it again inside an instruction.
            repeats = place.key == "instruction" and _is_long_and_in(messages[-1]["content"], text)
            if text and not repeats and not is_within(text, messages):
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
        kwargs = _unpacked(first_value(row, self.kwargs)) or {}
        if not isinstance(kwargs, dict):
            raise BadRow(f'"{KWARGS}" must be an object, such as {{"enable_thinking": false}}.')
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        if refused := [name for name in kwargs if _NOT_FOR_A_ROW.fullmatch(str(name))]:
            raise BadRow(f'"{KWARGS}" sets {refused[0]}, which a row may not. Remove it.')
        if not isinstance(kwargs.get("enable_thinking", False), bool):
            raise BadRow(f'"{KWARGS}" must set enable_thinking to true or false, without quotes.')
        if tools := _unpacked(first_value(row, self.tools)):
            tools = list(map(_unpacked, tools)) if isinstance(tools, list) else [tools]
            if not all(isinstance(tool, dict) for tool in tools):
                raise BadRow(
                    f'"{self.tools[0].column}" must be a list of JSON schemas, one for each tool. '
                    "To leave it out, list it in data.ignore_columns."
                )
            kwargs["tools"] = tools
        return kwargs or None


def is_within(text: str, messages: Iterable[Message]) -> bool:
    """Tells whether a message has these words, whatever the spaces and the letter case."""
    words = f" {' '.join(text.casefold().split())} "
    return any(words in f" {' '.join(m['content'].casefold().split())} " for m in messages)


def is_missing(value: Any, messages: list[Message]) -> bool:
    """Tells whether a column has something that the prompt lacks."""
    value = _unpacked(value)
    if not isinstance(value, str | list | dict):
        return False
    items = value if isinstance(value, list) else [value]
    texts = ("".join(whole_text(item).casefold().split()) for item in items)
    prompt = "".join("".join(message["content"] for message in messages).casefold().split())
    return not columns.is_empty(value) and any(text not in prompt for text in texts)


def may_be_of_the_question(name: str, value: Any) -> bool:
    """Tells whether a column holds sentences or a list of texts, and is no known metadata."""
    if _ABOUT_THE_QUESTION.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
        return False
    if columns.column_name(name) in columns.PROMPT:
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


def _unpacked(value: Any) -> Any:
    is_packed = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return cells.unpacked(value) if is_packed else value

"""Lists the names that data sets give their columns, and finds a name's value in a row."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from opd_jax.data.reading import cells

# Each of these is in order of preference.
CONVERSATION = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "question", "problem", *CONVERSATION, "query", "instruction", "input")
# The stems of OpenBookQA, HellaSwag, PIQA and WinoGrande.
STEM = ("question_stem", "ctx", "goal", "sentence")
PROMPT_OR_STEM = (*PROMPT, *STEM)
ANSWER: tuple[str, ...] = ("answer", "final_answer", "ground_truth", "reward_model.ground_truth")
ANSWER += ("solution", "answers.text", "correct_answer", "expected_answer")
RESPONSE = ("response", "completion", "output")
# Beside an instruction or an input, these hold what was wanted.
OUTPUT = ("target", *RESPONSE)
REASONING = ("reasoning_content", "reasoning", "thinking", "complex_cot")
SYSTEM = ("system", "system_prompt", "system_message")
# These go before the question, in this order.
CONTEXT: tuple[str, ...] = ("instruction", "context", "passage", "flores_passage", "article")
CONTEXT += ("story", "narrative", "paragraph", "body")
TOOLS = ("tools", "functions")


class Place(NamedTuple):
    key: str
    # As the file spells it, and the way from there into nested values.
    column: str
    path: tuple[str, ...]

    def value(self, row: Mapping[str, Any]) -> Any:
        value = row[self.column]
        for name in self.path:
            if isinstance(value, str):
                value = cells.unpacked(value)
            if not isinstance(value, dict):
                return None
            if name not in value:
                value = {column_name(str(typed)): inner for typed, inner in value.items()}
            value = value.get(name)
        return value


def column_name(typed: str) -> str:
    return typed.strip().lower()


def outermost(keys: Iterable[str]) -> set[str]:
    """Returns the columns in which these keys may be found."""
    return {column for key in keys for column in (key, key.partition(".")[0])}


def find(keys: Iterable[str], columns: Iterable[str]) -> list[Place]:
    """Returns where a row with these columns may have the keys, the best first."""
    named = [(column, column_name(column)) for column in columns][::-1]
    return [
        Place(key, column, () if key == name else tuple(key.split(".")[1:]))
        for key in keys
        for column, name in named
        if name in (key, key.partition(".")[0])
    ]


def first_value(row: Mapping[str, Any], places: Iterable[Place]) -> Any:
    """Returns the first value that is not empty, or else None."""
    return next((value for place in places if not is_empty(value := place.value(row))), None)


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas writes a missing value as NaN, which alone differs from itself.
    return value is None or value != value or (isinstance(value, list | dict) and not value)

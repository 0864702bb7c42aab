"""Turns a row's prompt into chat messages, from text, `role`/`content` or ShareGPT's form."""

import itertools
import re
from typing import Any

from opd_jax.tasks.problem import Message
from opd_jax.tasks.reading.cells import unpacked
from opd_jax.tasks.reading.rows import BadRow

_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"
)
_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](\w+)["']\s*:""")
_SPEAKER = re.compile(
    rf"""["'](role|from)["']\s*:\s*["'](user|assistant|system|{"|".join(_ROLES)})["']""",
    re.IGNORECASE,
)
_LIST_END = re.compile(r"\}\s*\]")


def plain_question(prompt: Any) -> str:
    """The text of a prompt that is one user message and no more, as most are. Else empty."""
    if type(prompt) is list and len(prompt) == 1:
        message = prompt[0]
        if type(message) is not dict or len(message) != 2 or message.get("role") != "user":
            return ""
        prompt = message.get("content")
    return prompt if type(prompt) is str and prompt.lstrip()[:1] not in ("[", "") else ""


def messages_of(prompt: Any, key: str) -> list[Message]:
    if isinstance(prompt, str):
        prompt = list_or_text(prompt, key)
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list):
        raise _not_messages(key)
    messages = [_message(item, key) for item in prompt]
    for message in messages:
        if message["role"] == "user":
            return messages  # Already in a chat template's own terms.
    return [message | {"role": _role(message)} for message in messages]


def is_reply(message: Message) -> bool:
    return message["role"] != "user" and _role(message) == "assistant"


def without_reply(messages: list[Message]) -> tuple[list[Message], str]:
    """The prompt, and the reply that ends the conversation, which may be several messages.

    A system message or an empty user turn asks nothing, so a reply before it is still the end.
    """
    end = len(messages)
    for turn in reversed(range(end)):
        role = _role(messages[turn])
        if role == "assistant":
            end = turn
        elif role not in ("system", "developer") and (
            role != "user" or messages[turn]["content"].strip()
        ):
            break
    return messages[:end], "\n".join(m["content"] for m in messages[end:] if is_reply(m))


def reply_to(prompt: list[Message], messages: list[Message]) -> str:
    """The assistant's turn that starts `messages`, or that follows their copy of the prompt."""
    asked, rest = ([m for m in part if _role(m) != "system"] for part in (prompt, messages))
    if _turns(rest[: len(asked)]) == _turns(asked):
        rest = rest[len(asked) :]
    return "\n".join(message["content"] for message in itertools.takewhile(is_reply, rest))


def has_question(messages: list[Message]) -> bool:
    for message in messages:  # noqa: SIM110 - Twice as fast as any(), and it runs for every row.
        if message["role"] == "user" and message["content"].strip():
            return True
    return False


def starts_as_objects(text: str) -> bool:
    """Other text is never taken for messages."""
    return bool(_OBJECTS.match(text))


def names_a_speaker(text: str) -> bool:
    return starts_as_objects(text) and bool(_SPEAKER.search(text))


def list_or_text(text: str, key: str) -> Any:
    """Messages that were saved as text. Taken for a question, they would show their reply."""
    if not (start := _OBJECTS.match(text)):
        return text
    has_speaker = _SPEAKER.search(text)
    if not has_speaker and start[1] not in ("role", "content", "from", "value"):
        return text
    if not isinstance(value := unpacked(text), str):
        return value
    if (has_speaker or start[1] == "content") and not _asks_about_a_list(text):
        raise BadRow(
            f'"{key}" starts as a list of messages, but is cut short or misquoted. '
            "Write it as JSON, or save the data as JSONL or parquet."
        )
    return text


def _asks_about_a_list(text: str) -> bool:
    """Whether a whole list comes first, and then words that are no further message."""
    if not (end := _LIST_END.search(text)):
        return False
    first, rest = text[: end.end()], text[end.end() :]
    has_words = any(map(str.isalpha, rest))
    return has_words and not _SPEAKER.search(rest) and isinstance(unpacked(first), list)


def _turns(messages: list[Message]) -> list[tuple[str, str]]:
    return [(_role(message), message["content"].strip()) for message in messages]


def _role(message: Message) -> str:
    role = message["role"].strip().lower()
    return _ROLES.get(role, role)


def _message(item: Any, key: str) -> Message:
    if not isinstance(item, dict):
        raise _not_messages(key)
    if isinstance(item.get("role"), str) and isinstance(item.get("content"), str):
        return item
    fields = {str(name).strip().lower(): value for name, value in item.items()}
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise BadRow(f'"{key}" holds a part that is not text. Remove the row.', "not text")
        content = "".join(part["text"] for part in content)
    elif content is None and fields.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise _not_messages(key)
    if "role" not in fields:
        return {"role": _role({"role": role}), "content": content}
    return fields | {"content": content}


def _not_messages(key: str) -> BadRow:
    return BadRow(f'"{key}" must be text, or a list of messages with "role" and "content" text.')

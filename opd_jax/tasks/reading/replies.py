"""A row's response and its privileged text, which are used whole."""

from typing import Any

from opd_jax.tasks.problem import Message
from opd_jax.tasks.reading import conversations
from opd_jax.tasks.reading.references import spelled


def responses(value: Any, key: str, prompt: list[Message]) -> list[str]:
    """From text, a list of texts (a response each), or messages that may repeat the prompt."""
    # A response may well be JSON, so only a list that names a speaker is taken for messages.
    if isinstance(value, str) and conversations.names_a_speaker(value):
        value = conversations.list_or_text(value, key)
    if isinstance(value, dict) and "content" in value:
        value = [{"role": "assistant"} | value]
    if _is_conversation(value):
        texts = [conversations.reply_to(prompt, conversations.messages_of(value, key))]
    else:
        texts = [whole_text(item) for item in (value if isinstance(value, list) else [value])]
    return [text for text in texts if text.strip()]


def whole_text(value: Any) -> str:
    """Empty if there is no value. A list has a line for each item."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(whole_text, value)))
    if isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str):
        return value["content"]
    return value if isinstance(value, str) else spelled(value) or ""


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)

"""A row's response and its privileged text, which are used whole."""

from collections.abc import Mapping
from typing import Any

from opd_jax.data.problem import Message
from opd_jax.data.reading import conversations
from opd_jax.data.reading.columns import CONVERSATION, Place
from opd_jax.data.reading.references import spelled
from opd_jax.data.reading.rows import BadRow


def of_row(
    row: Mapping[str, Any],
    places: list[Place],
    own_key: str,
    prompt: list[Message],
    reply: Message | None,
) -> list[Message]:
    """Returns the responses in the first column that has any, or else the prompt's own `reply`."""
    for place in places:
        value = place.value(row)
        if place.key in CONVERSATION and place.key != own_key:
            if reply:
                break
            if conversations.plain_question(value) or not isinstance(value, list | str):
                continue
        if found := _responses(value, place.key, prompt):
            return found
    return [reply] if reply and not own_key else []


def missing(own_key: str, section: str) -> BadRow:
    complaint = (
        f'"{own_key}" holds no response to the prompt. Fill it in, or set '
        f"{section}.response_key to the right column."
        if own_key
        else "there is no response. Name it response, end the conversation with the assistant's "
        f"reply, or set {section}.response_key to its column, such as solution."
    )
    skip = f"To leave such rows out, set {section}.skip_broken_rows=True."
    return BadRow(f"{complaint} {skip}", "no response")


def _responses(value: Any, key: str, prompt: list[Message]) -> list[Message]:
    """From text, a list of texts (a response each), or messages that may repeat the prompt."""
    # A response may well be JSON, so only a list that names a speaker is taken for messages.
    if isinstance(value, str) and conversations.names_a_speaker(value):
        value = conversations.list_or_text(value, key)
    if isinstance(value, dict) and not value.keys().isdisjoint(("content", "tool_calls")):
        value = [{"role": "assistant"} | value]
    if _is_conversation(value):
        found = [conversations.reply_to(prompt, conversations.messages_of(value, key))]
    else:
        items = value if isinstance(value, list) else [value]
        found = [{"role": "assistant", "content": whole_text(item)} for item in items]
    return [reply for reply in found if reply and conversations.says(reply)]


def whole_text(value: Any) -> str:
    """Empty if there is no value. A list has a line for each item."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "\n".join(filter(None, map(whole_text, value)))
    if isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str):
        return value["content"]
    return spelled(value) or ""


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)

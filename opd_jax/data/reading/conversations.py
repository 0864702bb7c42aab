"""Turns a row's prompt and responses into chat messages.

Each may be text, a list of `role` and `content`, or in ShareGPT's form.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from opd_jax.data.problem import Message
from opd_jax.data.reading.cells import unpacked, whole_text
from opd_jax.data.reading.columns import CONVERSATION, Place
from opd_jax.data.reading.rows import BadRow

_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"
)
_OWN_ROLES = ("user", "assistant", "system", "tool")
_TEXT_KEYS = {"text", "value", "content"}
_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](\w+)["']\s*:""")
_SPEAKER = re.compile(
    rf"""["'](role|from)["']\s*:\s*["'](user|assistant|system|{"|".join(_ROLES)})["']""",
    re.IGNORECASE,
)
_LIST_END = re.compile(r"\}\s*\]")
# What servers and data sets call a message's reasoning, and its being left out of training.
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "training", "loss")
# Mistral's, DeepSeek's and Qwen's APIs mark the start of a reply with one of these.
_STARTED = ("prefix", "partial")
_CONCLUDED = re.compile(r"\\boxed\s*\{.*\}|####\s*\S|</answer>")
_BROKEN_OFF = re.compile(r"(?:[:,=({\[]|<\w+>|```\w+|\b(?:is|are|be|equals))\s*\Z|\w \Z")


def plain_question(prompt: Any) -> str:
    """Returns the text of a prompt that is just one user message, as most are, or nothing."""
    if type(prompt) is list and len(prompt) == 1:
        message = prompt[0]
        if type(message) is not dict or len(message) != 2 or message.get("role") != "user":
            return ""
        prompt = message.get("content")
    return prompt if type(prompt) is str and prompt.lstrip()[:1] not in ("[", "") else ""


def messages_of(prompt: Any, key: str) -> list[Message]:
    if isinstance(prompt, str):
        prompt = _list_or_text(prompt, key)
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


def without_reply(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Returns the prompt, and the reply that ends the conversation, which may be several messages.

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
    return messages[:end], _as_one([m for m in messages[end:] if is_reply(m)])


def _reply_to(prompt: list[Message], messages: list[Message]) -> Message | None:
    """Returns the assistant's turn that starts `messages`, or follows their copy of the prompt."""
    asked, rest = ([m for m in part if _role(m) != "system"] for part in (prompt, messages))
    if _turns(rest[: len(asked)]) == _turns(asked):
        rest = rest[len(asked) :]
    return _as_one(list(itertools.takewhile(is_reply, rest)))


def _as_one(replies: list[Message]) -> Message | None:
    if len(replies) < 2:
        return replies[0] if replies else None
    merged = {key: value for reply in replies for key, value in reply.items() if value is not None}
    return merged | {
        "content": "\n".join(reply["content"] for reply in replies if reply["content"]),
        "tool_calls": [call for reply in replies for call in reply.get("tool_calls") or ()],
    }


def extras(reply: Message) -> dict[str, Any] | None:
    """Returns what a template renders of a reply besides its content."""
    if len(reply) == 2 and "content" in reply:
        return None
    found = {key: reply[key] for key in ("reasoning_content", "tool_calls") if reply.get(key)}
    return found or None


def says(reply: Message) -> bool:
    return bool(reply["content"].strip() or extras(reply))


def is_trained(reply: Message) -> bool:
    return 0 not in map(reply.get, _WEIGHTS)


def is_started(reply: Message, key: str, answer: str | None) -> bool:
    """Tells whether the reply that ends a prompt is to be continued, and is not its reference.

    `answer` is None if no other column has an answer or a response. A whole reply would give the
    answer away, so in a column that usually holds one, a start must visibly break off.
    """
    text = reply["content"]
    if not text.strip() or extras(reply):
        return False
    if True in map(reply.get, _STARTED):
        return True
    if answer is None or _CONCLUDED.search(text):
        return False
    if _BROKEN_OFF.search(text[-20:]):
        return not (answer and text.strip().endswith(answer))
    has_answer = answer and re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text)
    return key not in CONVERSATION and not has_answer


def history(value: Any) -> list[Message]:
    """Reads Alpaca's earlier turns, which are pairs of a question and a reply, or messages."""
    value = unpacked(value) if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(pair, list | tuple) for pair in value):
        value = [
            {"role": role, "content": text}
            for pair in value
            for role, text in itertools.zip_longest(("user", "assistant"), pair)
        ]
    if not isinstance(value, list):
        raise BadRow(
            '"history" must be a list of [question, reply] pairs. Give other text a place in '
            "data.template, or list the column in data.ignore_columns."
        )
    return messages_of(value, "history")


def has_question(messages: list[Message]) -> bool:
    for message in messages:  # noqa: SIM110 - Twice as fast as any(), and it runs for every row.
        if message["role"] == "user" and message["content"].strip():
            return True
    return False


def starts_as_objects(text: str) -> bool:
    """Tells whether a text opens a list of objects. Other text is never taken for messages."""
    return bool(_OBJECTS.match(text))


def _list_or_text(text: str, key: str) -> Any:
    """Unpacks messages that were saved as text. As a question, they would show their reply."""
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
    """Tells whether a whole list comes first, and then words that are no further message."""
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
    if len(item) == 2 and type(item.get("content")) is str and item.get("role") in _OWN_ROLES:
        return item
    fields = {str(name).strip().lower(): value for name, value in item.items()}
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value", fields.get("parts")))
    if not isinstance(role, str):
        raise _not_messages(key)
    if "role" not in fields:
        # ShareGPT's other keys are no template's business.
        kept = (*_REASONING, *_WEIGHTS, "tool_calls")
        fields = {name: fields[name] for name in kept if fields.get(name) is not None}
        fields["role"] = _role({"role": role})
    if isinstance(content, list):
        content, thought = _joined_parts(content, key)
        fields |= {"reasoning_content": thought} if thought else {}
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role.strip().lower() == "function_call" and _tool_calls(content):
        calls, content, fields["role"] = content, "", "assistant"
    if calls:
        if (listed := _tool_calls(calls)) is None:
            raise BadRow(f'"{key}" has a tool call with no function\'s name. Add it.')
        fields["tool_calls"] = listed
    for name in _REASONING:
        if isinstance(fields.get(name), str) and fields[name]:
            fields["reasoning_content"] = fields[name]
            break
    if content is None and extras(fields):
        content = ""
    if not isinstance(content, str):
        raise _not_messages(key)
    return fields | {"content": content}


def _joined_parts(parts: list[Any], key: str) -> tuple[str, str]:
    """Returns the text and the reasoning of a message's parts, each part on a line of its own."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        own = part if isinstance(part, dict) else {"text": part}
        kind = str(own.get("type") or "text")
        text = next((own[k] for k in ("text", "value", "content", kind) if own.get(k)), "")
        is_text = kind in _REASONING or (kind.endswith("text") and own.keys() & _TEXT_KEYS)
        if not is_text or not isinstance(text, str):
            raise BadRow(f'"{key}" holds a part that is not text. Remove the row.', "not text")
        (thoughts if kind in _REASONING else texts).append(text)
    return _on_lines(texts), _on_lines(thoughts)


def _on_lines(texts: list[str]) -> str:
    joined = ""
    for text in filter(None, texts):
        is_apart = not joined or joined[-1].isspace() or text[0].isspace()
        joined += text if is_apart else f"\n{text}"
    return joined


def _tool_calls(value: Any) -> list[dict[str, Any]] | None:
    """Returns calls in OpenAI's form, or None if these are no calls."""
    value = unpacked(value) if isinstance(value, str) else value
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            return None
        calls.append({"type": "function", "function": call} if function is call else call)
    return calls


def _not_messages(key: str) -> BadRow:
    return BadRow(f'"{key}" must be text, or a list of messages with "role" and "content" text.')


def responses_of(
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
            if plain_question(value) or not isinstance(value, list | str):
                continue
        if found := _responses(value, place.key, prompt):
            return found
    return [reply] if reply and not own_key else []


def no_response(own_key: str, section: str) -> BadRow:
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
    """Reads text, a list of texts (a response each), or messages that may repeat the prompt."""
    # A response may well be JSON, so only a list that names a speaker is taken for messages.
    if isinstance(value, str) and starts_as_objects(value) and _SPEAKER.search(value):
        value = _list_or_text(value, key)
    if isinstance(value, dict) and not value.keys().isdisjoint(("content", "tool_calls")):
        value = [{"role": "assistant"} | value]
    if _is_conversation(value):
        found = [_reply_to(prompt, messages_of(value, key))]
    else:
        items = value if isinstance(value, list) else [value]
        found = [{"role": "assistant", "content": whole_text(item)} for item in items]
    return [reply for reply in found if reply and says(reply)]


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)

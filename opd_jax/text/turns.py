"""Writes an assistant's turn as the chat template does, from where the prompt leaves off."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

OPEN_THINK = re.compile(r"<think>\s*\Z")
LEADING_THINK = re.compile(r"\A\s*<think>\n?")

# How a prompt may end: with reasoning opened, or with it ruled out by a closed block.
_PROMPTS_THINK = re.compile(r"(?P<open><think>\s*)?(?P<closed></think>\s*)?\Z")
_BLOCK = re.compile(r"\A\s*(?:<think>)?(?P<reasoning>.*?)</think>\s*", re.DOTALL)
_STAND_IN = "An answer"


def is_thinking(text: str) -> bool:
    """Tells whether a text ends inside a block of reasoning."""
    return text.rfind("<think>") > text.rfind("</think>")


def reasoning_of(reply: Message) -> str:
    block = _BLOCK.match(reply["content"])
    return (block["reasoning"] if block else reply.get("reasoning_content") or "").strip()


def rendered(prompt: str, reply: Message, render: Callable[[Message], str], thinks: bool) -> str:
    """Returns what follows `prompt` in `render(reply)`, without the end of the turn.

    A template renders a past turn, which need not begin as its own prompt ends: R1's opens
    `<think>` in the prompt and drops the reasoning of every turn. If the template `thinks`, that
    reasoning is put back.
    """
    if is_thinking(reply["content"]):
        return after(prompt, reply["content"])  # It was cut short, which no template expects.
    head = _PROMPTS_THINK.sub("", prompt, count=1)
    lead, has_reply, end = render({"role": "assistant", "content": _STAND_IN}).rpartition(_STAND_IN)
    whole, header = render(reply), _PROMPTS_THINK.sub("", lead, count=1)
    # Earlier turns may be written otherwise once a reply follows them.
    start = next((start for start in (head, header) if start and whole.startswith(start)), None)
    if start is None or not has_reply:
        return after(prompt, reply["content"])
    turn = whole[len(start) :].removesuffix(end)
    if reasoning_of(reply) and "</think>" not in turn:
        if block := _BLOCK.match(reply["content"]):
            turn = block[0] + turn.lstrip()
        elif thinks or head != prompt:
            turn = _block(reasoning_of(reply)) + turn
    return after(prompt, turn)


def after(prompt: str, turn: str) -> str:
    """Fits a turn to its prompt, so that the two have one block of reasoning between them."""
    ending, block = _PROMPTS_THINK.search(prompt), _BLOCK.match(turn)
    assert ending, "The pattern matches every text."
    if ending["closed"]:
        return turn[block.end() :] if block else LEADING_THINK.sub("", turn)
    if not ending["open"]:
        return turn
    if not block and not is_thinking(turn):
        turn = _block("") + turn
    return (
        turn.removeprefix(ending[0]) if turn.startswith(ending[0]) else LEADING_THINK.sub("", turn)
    )


def _block(reasoning: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n"


def spellings(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yields a conversation with its tool calls as they are, and then as other templates need.

    Arguments are an object to some templates and JSON text to others, and R1's writes a call
    only where the content is None.
    """
    yield list(messages)
    if any(message.get("tool_calls") for message in messages):
        for content in ("", None):
            for convert in (_parsed, _dumped):
                yield [_respelled(message, convert, content) for message in messages]


def shows_calls(text: str, messages: Sequence[Message]) -> bool:
    """Tells whether the last message with tool calls has their arguments in `text`, quoted once."""
    calls = next((m["tool_calls"] for m in reversed(messages) if m.get("tool_calls")), ())
    for function in (call.get("function", call) for call in calls):
        arguments = function.get("arguments")
        is_text = isinstance(arguments, str) and '"' in arguments
        if function["name"] not in text or (is_text and _json(arguments) in text):
            return False
    return True


def _respelled(message: Message, convert: Callable[[Any], Any], content: str | None) -> Message:
    if not message.get("tool_calls"):
        return message
    functions = [call.get("function", call) for call in message["tool_calls"]]
    calls = [
        {"type": "function", **call, "function": own | {"arguments": convert(own.get("arguments"))}}
        for call, own in zip(message["tool_calls"], functions, strict=True)
    ]
    return {**message, "content": message["content"] or content, "tool_calls": calls}


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments or {}
    except ValueError:
        return arguments


def _dumped(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else _json(arguments or {})


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)

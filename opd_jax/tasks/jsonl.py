"""Reads problems from a JSON Lines file."""

import decimal
import io
import json
from pathlib import Path
from typing import Any

from opd_jax.errors import UserError
from opd_jax.tasks.problem import Problem

_PROMPT_KEYS = ("prompt", "question", "problem", "messages")
_EXAMPLE = '{"prompt": "What is 2 + 3?", "answer": "5"}'


class _BadRow(Exception):
    """Says what is wrong with a row. The reader adds the file and the line."""


def read(path: Path) -> list[Problem]:
    problems = []
    try:
        with path.open("rb") as raw:
            # Peeked at, since a pipe cannot be read twice.
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), "surrogateescape")
            for number, line in enumerate(file, 1):
                # Files that were joined keep a byte order mark at each seam.
                if row := line.lstrip("\ufeff").strip():
                    try:
                        problems.append(_problem(_parse(row)))
                    except _BadRow as error:
                        raise UserError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise UserError(
            f"Cannot read the data file {path}: {error.strerror}. Set data.source to a JSONL file."
        ) from error
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from error
    if not problems:
        raise UserError(f"The data file {path} is empty. Write one problem a line: {_EXAMPLE}")
    return problems


def _parse(row: str) -> dict[str, Any]:
    try:
        row.encode()
    except UnicodeEncodeError:
        raise _BadRow(
            "this is not UTF-8 text. Save the file as uncompressed UTF-8 JSONL."
        ) from None
    try:
        # Decimal keeps an answer such as 2.50 as it was typed.
        fields = json.loads(row, parse_float=decimal.Decimal)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too large or too deeply nested")
        raise _BadRow(f"not valid JSON ({reason}). Write one object a line: {_EXAMPLE}") from None
    if not isinstance(fields, dict):
        raise _BadRow(f"not a JSON object. Write one object a line: {_EXAMPLE}")
    return {key.strip().lower(): value for key, value in fields.items() if value is not None}


def _problem(fields: dict[str, Any]) -> Problem:
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        found = ", ".join(fields) or "none"
        raise _BadRow(
            f"there is no prompt (keys with a value: {found}). Write rows like {_EXAMPLE}"
        )
    prompt, answer = fields[key], fields.get("answer")
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        raise _BadRow(
            f'"{key}" must be text, or a list of messages with "role" and "content" text.'
        )
    if prompt and prompt[-1]["role"] == "assistant":
        # A reference response: the student must not see it.
        reference = prompt.pop()["content"]
        answer = reference if answer is None else answer
    if not any(message["role"] == "user" and message["content"].strip() for message in prompt):
        raise _BadRow(f'"{key}" has no text from the user. Fill it in, or remove the row.')
    try:
        text = json.dumps([prompt, answer], default=float, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise _BadRow("a \\u escape is half of a character. Complete it or remove it.") from None
    return Problem(tuple(json.loads(text)[0]), None if answer is None else str(answer))


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )

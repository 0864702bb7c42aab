"""`generate` returns a model's replies to a few prompts, as text."""

import datetime
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opd_jax.config import schema, validation
from opd_jax.config.schema import Count, CountOrZero
from opd_jax.data import encoding
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem
from opd_jax.data.reading import conversations
from opd_jax.data.reading.rows import BadRow
from opd_jax.errors import UserError
from opd_jax.models import pair
from opd_jax.ops import chunks
from opd_jax.setup import devices
from opd_jax.setup.devices import session
from opd_jax.text.chat import Messages

_log = logging.getLogger(__name__)

# Prompts are padded to a multiple of this, so that the next call finds its program compiled.
_LENGTH_STEP = 64


def generate(
    model: str | os.PathLike[str],
    prompts: str | Messages | Sequence[str | Messages],
    *,
    system_prompt: str = "",
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    samples: int = 1,
    seed: int = 0,
    template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 32,
    precision: str = "auto",
) -> Any:
    """Returns a model's reply as text, or a list of replies for a list of prompts.

    Each call loads and frees the weights, so pass prompts together.

    Args:
        model: A hub name or a folder, such as an export.
        prompts: One prompt or a list. Each is text or a list of messages.
        system_prompt: Text to replace a conversation's own system prompt.
        max_new_tokens: The longest reply, if the context allows.
        temperature: 0 decodes greedily.
        top_p: The probability mass to sample from.
        top_k: The most tokens to sample from. 0 is all.
        samples: Replies to each prompt. Above 1, each prompt gets a list.
        seed: The same seed gives the same replies.
        template_kwargs: Arguments for the chat template.
        batch_size: How many replies are written at once.
        precision: `auto`, `float32` or `bfloat16`.
    """
    chat = _section(
        schema.Model,
        model=model,
        system_prompt=system_prompt,
        template_kwargs=template_kwargs or {},
    )
    if not chat["model"]:
        raise UserError("model is empty. Give a hub name or a model's folder.")
    sampling = _section(
        schema.Sampling,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
    )
    samples = validation.checked("samples", samples, Count)
    batch_size = validation.checked("batch_size", batch_size, Count)
    seed = validation.checked("seed", seed, CountOrZero)
    compute = validation.checked(
        "precision", precision, validation.field_types(schema.Precision)["compute"]
    )
    is_single, problems = _problems(prompts)
    if not problems:
        return []
    size = chunks.even_size(len(problems), batch_size // samples)
    rollout = schema.Sampling(prompts=size, group_size=samples, slots=batch_size, **sampling)
    with session(Path()):
        member = pair.open_member("model", schema.Model(**chat), None, datetime.date.today())
        texts = _replies(member, problems, rollout, seed, schema.Precision(compute))
    replies = (
        texts if samples == 1 else [texts[i : i + samples] for i in range(0, len(texts), samples)]
    )
    return replies[0] if is_single else replies


def _section(section: Any, **arguments: Any) -> dict[str, Any]:
    """Each argument is checked as the setting of its name is."""
    kinds = validation.field_types(section)
    return {name: validation.checked(name, value, kinds[name]) for name, value in arguments.items()}


def _problems(prompts: Any) -> tuple[bool, list[Problem]]:
    """Returns whether it is a single prompt, and the problems."""
    try:
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    except TypeError:
        listed = [prompts]
    is_conversation = bool(listed) and all(isinstance(item, Mapping) for item in listed)
    if is_conversation or isinstance(prompts, str):
        return True, [_problem(listed if is_conversation else prompts, "prompts")]
    return False, [_problem(prompt, f"prompts[{i}]") for i, prompt in enumerate(listed)]


def _problem(prompt: Any, name: str) -> Problem:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    try:
        messages = conversations.messages_of(
            list(prompt) if type(prompt) is tuple else prompt, name
        )
    except BadRow as error:
        raise UserError(str(error)) from None
    if not conversations.has_question(messages) or conversations.is_reply(messages[-1]):
        raise UserError(f"{name} asks nothing. End it with some text from the user.")
    return Problem(tuple(messages))


def _replies(
    member: pair.Member,
    problems: list[Problem],
    rollout: schema.Sampling,
    seed: int,
    precision: schema.Precision,
) -> list[str]:
    chat = member.chat
    pair.check_tokenizer(member)
    encoded = map(tuple, encoding.prompts(chat, problems))
    examples = [Example(problem, ids, ids) for problem, ids in zip(problems, encoded, strict=True)]
    longest = max(len(example.student_ids) for example in examples)
    context = member.architecture.context
    if longest >= context:
        raise UserError(
            f"A prompt has {longest:,} tokens, which leaves no room for a reply in the model's "
            f"context of {context:,}. Shorten it."
        )
    if rollout.group_size > 1 and not rollout.temperature:
        _log.warning("At temperature=0 a prompt's samples are alike. Raise the temperature.")

    def text(example: Example, ids: list[int], truncated: bool) -> str:
        room = context - len(example.student_ids)
        if is_cut := len(ids) > room:
            _log.warning("A reply is cut off at the end of the model's context of %d.", context)
        return encoding.response_text(chat, example.problem, ids[:room], truncated or is_cut)

    with devices.responding(member, rollout, seed, schema.Mesh(), precision) as respond:
        responses = respond([e.student_ids for e in examples], longest + -longest % _LENGTH_STEP, 0)
    return [text(examples[row // rollout.group_size], *own) for row, own in enumerate(responses)]

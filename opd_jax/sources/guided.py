"""A batch takes on what a user's hook has said: the teacher's contexts, and the rows' weights."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from opd_jax import hosts
from opd_jax.data import encoding
from opd_jax.data.examples import Example, prompt_pair
from opd_jax.errors import UserError
from opd_jax.sampling.generator import fitted_width
from opd_jax.sources import guidance
from opd_jax.sources.base import Collected, Models, Source
from opd_jax.text.chat import ChatFormat
from opd_jax.types import Batch

_log = logging.getLogger(__name__)

# Text can take more tokens where it meets other text.
SPARE_TOKENS = 8
# Room for what a hook says around a response that it quotes.
_FRAMING_TOKENS = 256


class HookFailed(UserError):
    """Every host raises it before the step's update, so the state can still be saved."""


def teacher_width(source: Source) -> int:
    """Returns the room for the teacher's longest prompt and a context."""
    room = source.responses.max_context_tokens or source.sampling.max_new_tokens + _FRAMING_TOKENS
    return source.widths[1] + SPARE_TOKENS + room


def guided(source: Source, collected: Collected, models: Models) -> Collected:
    """Gives each row of a graded batch its own teacher's prompt. Equal ones are computed once."""
    contexts, weights = zip(*_agreed(source, collected, models), strict=True)
    teacher, most = models.pair.teacher.chat, teacher_width(source)

    @functools.cache
    def informed(prompt: int, context: str) -> tuple[Example, bool]:
        example = collected.examples[prompts.index(prompt)]
        if not context:
            return example, False
        return with_text(example, teacher, lambda asked, text: f"{asked}\n\n{text}", context, most)

    prompts = collected.batch.rows.prompt_R.tolist()
    keys = list(zip(prompts, contexts, strict=True))
    examples, are_cut = zip(*(informed(*key) for key in keys), strict=True)
    if any(are_cut):
        _log.warning(
            "Step %d cut %d of the hook's contexts short. Raise responses.max_context_tokens.",
            *(models.student.step, sum(are_cut)),
        )
    prompt_R: Any = np.array([*map(keys.index, keys)], np.int32)
    rows = collected.batch.rows._replace(prompt_R=prompt_R)
    width = fitted_width(max(len(example.teacher_ids) for example in examples), most)
    batch = Batch(
        prompt_pair(examples, (source.widths[0], width)),
        rows.with_extras(weight=np.array(weights, np.float32)),
    )
    metrics = {
        "rollout/weight": float(np.mean(weights)),
        "rollout/with_context": float(np.mean([*map(bool, contexts)])),
    }
    return dataclasses.replace(
        collected,
        batch=batch,
        examples=examples,
        notes=[{"context": context} for context in contexts],
        metrics={**collected.metrics, **metrics},
    )


def _agreed(source: Source, collected: Collected, models: Models) -> list[tuple[str, float]]:
    """Returns each row's context and weight. One host decides, since a hook may be random."""
    found, failure = [], None
    try:
        found = [] if hosts.index() else _asked(source, collected, models)
    except UserError as error:
        failure = error
    found, message = hosts.Channel("hook").all_gather([found, failure and str(failure)])[0]
    if message:
        raise HookFailed(message) from failure
    return found


def _asked(source: Source, collected: Collected, models: Models) -> list[tuple[str, float]]:
    rows, found = collected.batch.rows, dict[int, tuple[str, float]]()
    responses = guidance.responses(models.pair.student.chat, rows.responses(), collected.grades)
    by_group = np.argsort(rows.prompt_R, kind="stable").reshape(-1, source.sampling.group_size)
    for group in by_group.tolist():
        problem, given = collected.examples[group[0]].problem, [responses[n] for n in group]
        said = guidance.ask(source.responses.hook, problem, given, models.student.step or 0)
        found.update(zip(group, said, strict=True))
    return [found[row] for row in sorted(found)]


def with_text(
    example: Example, teacher: ChatFormat, join: Callable[[str, str], str], text: str, most: int
) -> tuple[Example, bool]:
    """Joins the teacher's last user message with as much of `text` as fits into `most` tokens.

    It also says whether any was cut. The student's prompt stays as it is.
    """
    if encoding.is_rendered(teacher, example.problem):
        raise encoding.rendered_error(example.problem, "the teacher cannot be told more in it")
    problem, kept = example.problem.for_teacher(teacher.wrapping), text

    def encode(text: str) -> list[int]:
        messages = problem.asking(join(problem.asked, text)).messages
        return teacher.encode([messages], problem.template_kwargs)[0]

    while len(ids := encode(kept)) > most and kept:
        kept = kept[: len(kept) * 15 // 16]
    return dataclasses.replace(example, teacher_ids=tuple(ids)), kept != text

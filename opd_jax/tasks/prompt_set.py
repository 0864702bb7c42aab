"""Tokenised prompts: which are held out, and which each step trains on."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Sequence

import numpy as np

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.tasks.problem import Problem
from opd_jax.text.chat import ChatFormat
from opd_jax.types import PromptPair, Prompts

_log = logging.getLogger(__name__)

# Prompts are padded to a multiple of this, so that similar data shares a compiled program.
_LENGTH_STEP = 8
_HOLDOUT_STREAM, _EPOCH_STREAM = 0, 1


@dataclasses.dataclass(frozen=True)
class Example:
    problem: Problem
    student_ids: tuple[int, ...]
    teacher_ids: tuple[int, ...]


class PromptSet:
    """Every batch is padded to the longest prompt of the run, so the step compiles once."""

    def __init__(
        self,
        problems: Sequence[Problem],
        student: ChatFormat,
        teacher: ChatFormat,
        settings: schema.Settings,
    ) -> None:
        self._seed, self._batch_size = settings.seed, settings.rollout.prompts
        examples = _within_limit(problems, student, teacher, settings.data.max_prompt_tokens)
        self.skipped = len(problems) - len(examples)
        self.heldout, self.training = _hold_out(examples, settings.holdout, settings.seed)
        self.longest = (
            max(len(example.student_ids) for example in examples),
            max(len(example.teacher_ids) for example in examples),
        )

    def for_step(self, step: int) -> list[Example]:
        """A function of the seed and the step alone. Each epoch sees every prompt once."""
        size = len(self.training)
        places = range((step - 1) * self._batch_size, step * self._batch_size)
        return [self.training[_order(self._seed, p // size, size)[p % size]] for p in places]

    def batch(self, examples: Sequence[Example]) -> PromptPair:
        return PromptPair(
            pad([example.student_ids for example in examples], self.longest[0]),
            pad([example.teacher_ids for example in examples], self.longest[1]),
        )

    def digest(self) -> str:
        """Changes with anything that changes the training prompts: data, template or tokenizer."""
        digest = hashlib.sha256()
        for example in self.training:
            digest.update(json.dumps([example.student_ids, example.teacher_ids]).encode())
        return digest.hexdigest()


def pad(prompts: Sequence[Sequence[int]], longest: int) -> Prompts:
    ids_PS = np.zeros((len(prompts), longest + -longest % _LENGTH_STEP), np.int32)
    for row, ids in zip(ids_PS, prompts, strict=True):
        row[: len(ids)] = ids
    return Prompts(ids_PS, np.array([len(ids) for ids in prompts], np.int32))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _EPOCH_STREAM, epoch]).permutation(size)


def _within_limit(
    problems: Sequence[Problem], student: ChatFormat, teacher: ChatFormat, limit: int
) -> list[Example]:
    conversations = [problem.messages for problem in problems]
    encoded = zip(
        problems, student.encode(conversations), teacher.encode(conversations), strict=True
    )
    examples = [Example(problem, tuple(ours), tuple(theirs)) for problem, ours, theirs in encoded]
    lengths = [max(len(example.student_ids), len(example.teacher_ids)) for example in examples]
    kept = [example for example, length in zip(examples, lengths, strict=True) if length <= limit]
    if not kept:
        raise UserError(
            f"Every prompt is longer than data.max_prompt_tokens = {limit}: the shortest has "
            f"{min(lengths)} tokens. Raise the limit."
        )
    if len(kept) < len(examples):
        _log.warning(
            "Skipped %d of %d prompts that are longer than data.max_prompt_tokens = %d.",
            len(examples) - len(kept),
            len(examples),
            limit,
        )
    return kept


def _hold_out(
    examples: list[Example], count: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """Held-out examples and training ones. A repeated prompt is never in both."""
    distinct = list({example.student_ids: example for example in examples}.values())
    if count >= len(distinct):
        raise UserError(
            f"data.holdout = {count} leaves nothing to train on: the data has {len(distinct)} "
            "distinct usable prompts. Lower data.holdout, or set eval.every=0."
        )
    chosen = np.random.default_rng([seed, _HOLDOUT_STREAM]).permutation(len(distinct))[:count]
    heldout = [distinct[index] for index in chosen]
    heldout_ids = {example.student_ids for example in heldout}
    return heldout, [example for example in examples if example.student_ids not in heldout_ids]

"""Tokenised prompts: which are held out, and which each step trains on."""

from collections.abc import Sequence

import numpy as np

from opd_jax.config import schema
from opd_jax.tasks import lazy_order, problem_table
from opd_jax.tasks.eager_order import EagerOrder
from opd_jax.tasks.examples import Example as Example
from opd_jax.tasks.problem import Problem
from opd_jax.text.chat import ChatFormat
from opd_jax.types import PromptPair, Prompts

# Prompts are padded to a multiple of this, so that similar data shares a compiled program.
_LENGTH_STEP = 8


class PromptSet:
    """Every batch is padded to `longest`, so the step compiles once.

    A small data set is tokenised now. A large one is tokenised ahead of each step: then `longest`
    is a bound, `training` includes prompts that will prove too long, and `skipped` grows as they
    do. The two have different orders, so a resumed run passes its digest to keep its own.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        student: ChatFormat,
        teacher: ChatFormat,
        settings: schema.Settings,
        resumed_digest: str | None = None,
    ) -> None:
        lazy = len(problems) > problem_table.SMALL
        if resumed_digest:
            lazy = resumed_digest.startswith(lazy_order.DIGEST_PREFIX)
        self.is_lazy = lazy
        self._order: EagerOrder | lazy_order.LazyOrder
        if lazy:
            table = problem_table.ProblemTable.of(problems)
            self._order = lazy_order.LazyOrder(table, student, teacher, settings)
        else:
            self._order = EagerOrder(problems, student, teacher, settings)
        self._batch_size = settings.rollout.prompts
        self.heldout, self.longest = self._order.heldout, self._order.longest
        self.training: Sequence[Example] = self._order.training

    @property
    def skipped(self) -> int:
        """How many prompts were longer than `data.max_prompt_tokens` or a model's context."""
        return self._order.skipped

    def for_step(self, step: int) -> list[Example]:
        """A function of the seed and the step alone. Each epoch sees every prompt once."""
        return self._order.at(range((step - 1) * self._batch_size, step * self._batch_size))

    def batch(self, examples: Sequence[Example]) -> PromptPair:
        return PromptPair(
            pad([example.student_ids for example in examples], self.longest[0]),
            pad([example.teacher_ids for example in examples], self.longest[1]),
        )

    def digest(self) -> str:
        """Changes with anything that changes the training prompts: data, template or tokenizer."""
        return self._order.digest()


def pad(prompts: Sequence[Sequence[int]], longest: int) -> Prompts:
    ids_PS = np.zeros((len(prompts), longest + -longest % _LENGTH_STEP), np.int32)
    for row, ids in zip(ids_PS, prompts, strict=True):
        row[: len(ids)] = ids
    return Prompts(ids_PS, np.array([len(ids) for ids in prompts], np.int32))  # type: ignore[arg-type]

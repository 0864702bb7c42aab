"""The order of a data set that is small enough to tokenise at the start."""

import logging
from collections.abc import Sequence

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.tasks import examples as tokenised
from opd_jax.tasks.examples import Example
from opd_jax.tasks.problem import Problem
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)


class EagerOrder:
    def __init__(
        self,
        problems: Sequence[Problem],
        student: ChatFormat,
        teacher: ChatFormat,
        settings: schema.Settings,
    ) -> None:
        self._seed = settings.seed
        examples = tokenised.tokenise(list(problems), student, teacher, hosts.Channel("prompts"))
        limits = tokenised.Limits.of(settings.data.max_prompt_tokens, student, teacher)
        examples = _within_limits(examples, limits)
        self.skipped = len(problems) - len(examples)
        self.heldout, self.training = _hold_out(examples, settings.holdout, settings.seed)
        self.longest = (
            max(len(example.student_ids) for example in examples),
            max(len(example.teacher_ids) for example in examples),
        )

    def at(self, places: range) -> list[Example]:
        size = len(self.training)
        return [
            self.training[tokenised.epoch_order(self._seed, place // size, size)[place % size]]
            for place in places
        ]

    def digest(self) -> str:
        return tokenised.digest(self.training)


def _within_limits(examples: list[Example], limits: tokenised.Limits) -> list[Example]:
    kept = [example for example in examples if example.fits(limits)]
    if not kept:
        raise UserError(
            f"Every prompt is longer than {limits.name}: the shortest has "
            f"{min(max(example.lengths) for example in examples)} tokens. {limits.fix}"
        )
    if skipped := len(examples) - len(kept):
        _log.warning(
            "Skipped %d of %d prompts that are longer than %s.", skipped, len(examples), limits.name
        )
    return kept


def _hold_out(
    examples: list[Example], count: int, seed: int
) -> tuple[list[Example], list[Example]]:
    """Held-out examples and training ones. A repeated prompt is never in both."""
    distinct = list({example.student_ids: example for example in examples}.values())
    if count >= len(distinct):
        raise tokenised.nothing_to_train_on(count, len(distinct))
    heldout = [distinct[index] for index in tokenised.holdout_order(seed, len(distinct))[:count]]
    heldout_ids = {example.student_ids for example in heldout}
    return heldout, [example for example in examples if example.student_ids not in heldout_ids]

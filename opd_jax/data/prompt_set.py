"""Decides which tokenised prompts are held out, and which each step trains on."""

from collections.abc import Sequence

import numpy as np

from opd_jax.config import schema
from opd_jax.data import orders, overlap, problem_table
from opd_jax.data.examples import Example
from opd_jax.data.problem import Problem
from opd_jax.text.chat import ChatFormat


class PromptSet:
    """Every batch is padded to `longest`, so the step compiles once.

    A small data set is tokenised now. A large one is tokenised ahead of each step: then `longest`
    is a bound, `training` includes prompts that will prove too long, and `skipped` grows as they
    do. The two have different orders, so a resumed run passes its digest to keep its own.

    If the data has any prompts with the keys `among`, only those are held out. Exact copies of a
    held-out prompt never train, and `leave_out` takes out whatever else must not.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        student: ChatFormat,
        teacher: ChatFormat,
        settings: schema.Settings,
        resumed_digest: str | None = None,
        among: overlap.Keys = frozenset(),
    ) -> None:
        lazy = len(problems) > problem_table.SMALL
        if resumed_digest:
            lazy = resumed_digest.startswith(orders.DIGEST_PREFIX)
        self.is_lazy, self.among = lazy, among
        # A migration makes the set again from these.
        self.inputs = problems, student, teacher, settings
        self._keys_N2 = overlap.keys(problems)
        is_candidate_N = overlap.among(self._keys_N2, among)
        self.holdout_seed = settings.data.holdout_seed
        options = {
            "seed": settings.seed,
            "holdout": settings.holdout,
            "holdout_seed": self.holdout_seed,
            "max_prompt_tokens": settings.data.max_prompt_tokens,
        }
        self._order: orders.EagerOrder | orders.LazyOrder
        if lazy:
            table = problem_table.ProblemTable.of(problems)
            self._order = orders.LazyOrder(table, student, teacher, is_candidate_N, **options)
        else:
            self._order = orders.EagerOrder(problems, student, teacher, is_candidate_N, **options)
        self._batch_size = settings.rollout.prompts
        # It is added to each place in the order, so that a fork goes on where its parent was.
        self.offset = 0
        self.heldout, self.longest = self._order.heldout, self._order.longest
        self.heldout_keys = overlap.identifying(self._keys_N2, self._order.heldout_rows)
        # How many usable rows are neither held out nor trained on, and the keys that took them.
        self.left_out, self.left_out_keys = self._order.copies, overlap.Keys()

    @property
    def training(self) -> Sequence[Example]:
        return self._order.training

    def training_keys(self, wanted: overlap.Keys) -> np.ndarray:
        """Returns the keys of the prompts that have a wanted one and would be trained on."""
        return self._keys_N2[self._rows_with(wanted)]

    def leave_out(self, unwanted: overlap.Keys) -> None:
        """Takes prompts out of training, before any step is drawn. It never takes the last."""
        rows = self._rows_with(unwanted)
        if 0 < len(rows) < len(self.training):
            self._order.train_on(np.setdiff1d(self._order.rows, rows))
            self.left_out += len(rows)
            self.left_out_keys |= unwanted.intersection(self._keys_N2[rows].ravel().tolist())

    def _rows_with(self, wanted: overlap.Keys) -> np.ndarray:
        rows = self._order.rows
        return self._order.usable(rows[overlap.among(self._keys_N2[rows], wanted)])

    @property
    def skipped(self) -> int:
        """Counts the prompts longer than `data.max_prompt_tokens` or a model's context."""
        return self._order.skipped

    def for_step(self, step: int) -> list[Example]:
        """Returns a step's prompts, given by its number and the seed. An epoch has each once."""
        return self.at(range((step - 1) * self._batch_size, step * self._batch_size))

    def at(self, places: range) -> list[Example]:
        """Returns a stretch of the prompts that the steps draw, one step after another."""
        return self._order.at(range(self.offset + places.start, self.offset + places.stop))

    def digest(self) -> str:
        """Changes with anything that changes the training prompts: data, template or tokenizer."""
        return self._order.digest()

    def metrics(self, step: int) -> dict[str, int]:
        """Counts what never trains, at the first step or for as long as a count can grow."""
        if step > 1 and not self.is_lazy:
            return {}
        return {"data/skipped_prompts": self.skipped, "data/left_out_prompts": self.left_out}

    def __str__(self) -> str:
        return f"on {len(self.training)} prompts, with {len(self.heldout)} more held out"

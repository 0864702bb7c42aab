"""The order of a large data set, whose prompts are tokenised shortly before their step."""

import bisect
import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data import examples as tokenised
from opd_jax.data.examples import Example
from opd_jax.data.problem_table import ProblemTable
from opd_jax.data.prompt_lengths import PromptLengths, Tokenise
from opd_jax.errors import UserError
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)

DIGEST_PREFIX = "lazy:"

_ROWS_AT_ONCE = 1024
_ROWS_IN_DIGEST = 64


class LazyOrder:
    """The first epoch walks a shuffle of all rows, passing over those that prove too long.

    Later epochs shuffle the rows that it kept. So each epoch sees every usable prompt once, and a
    resumed run finds its place by tokenising only the prompts that might have been too long.
    """

    def __init__(
        self,
        table: ProblemTable,
        student: ChatFormat,
        teacher: ChatFormat,
        settings: schema.Settings,
        is_candidate_N: np.ndarray,
    ) -> None:
        self._table, self._seed, limit = table, settings.seed, settings.data.max_prompt_tokens
        self._limits = tokenised.Limits.of(limit, student, teacher)
        self._alone = functools.partial(tokenised.tokenise, student=student, teacher=teacher)
        # Every host walks the same rows in the same order, so they can share the tokenising.
        self._tokenise = functools.partial(self._alone, channel=hosts.Channel.new("prompts"))
        self._lengths = PromptLengths(table, self._tokenise, limit, teacher.wrapping)
        self.longest = self._lengths.longest()
        # What else decides the order, where it does: the digest has it.
        self._marks: list[Any] = []
        if self._lengths.narrow(self._limits.student, self._limits.teacher):
            self.longest = self._lengths.longest()
            self._marks.append([self._limits.student, self._limits.teacher])
        self.heldout_rows, self.heldout, rows = self._hold_out(settings.holdout, is_candidate_N)
        self.copies = len(table) - len(rows) - len(self.heldout)
        self._check_first_stretch(self._start(rows))
        # Once steps begin, this one thread does all their walking and tokenising.
        self._worker = ThreadPoolExecutor(1, "opd_jax-prompts")
        self._prepared: dict[range, Future[list[Example]]] = {}

    def train_on(self, rows: np.ndarray) -> None:
        """Starts again with fewer rows. No step may have been drawn."""
        self._marks.append(hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest())
        visited = self._start(rows)
        if not len(self._kept):
            raise self._all_too_long(visited)

    def usable(self, rows: np.ndarray) -> np.ndarray:
        stretches = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return np.concatenate([stretch[self._lengths.fit(stretch)] for stretch in stretches])

    def _start(self, rows: np.ndarray) -> int:
        """Walks the first stretch, and returns its length."""
        self.rows, self.training = rows, _TokenisedRows(self._table, rows, self._alone)
        self._unvisited = rows[tokenised.epoch_order(self._seed, 0, len(rows))]
        self._kept = np.empty(0, rows.dtype)
        # How many rows were kept before each stretch of the walk, and were too long after it.
        self._kept_before: list[int] = []
        self._too_long_after: list[int] = []
        self._furthest_place = 0
        self._walk()
        return len(rows) - len(self._unvisited)

    @property
    def skipped(self) -> int:
        """Prompts found too long up to the furthest step so far, however far the worker is."""
        return self._too_long_after[bisect.bisect(self._kept_before, self._furthest_place) - 1]

    def at(self, places: range) -> list[Example]:
        start, size = places.start, len(places)
        # The step before stays too: its logs are written while this one runs.
        before, after = range(start - size, start), range(start + size, start + 2 * size)
        self._prepared = {p: f for p, f in self._prepared.items() if p in (before, places, after)}
        for wanted in (places, after):
            if wanted not in self._prepared:
                self._prepared[wanted] = self._worker.submit(self._prepare, wanted)
        examples = self._prepared[places].result()
        self._furthest_place = max(self._furthest_place, places[-1])
        return list(examples)

    def digest(self) -> str:
        """Of every prompt's text, and of some prompts' tokens to tell tokenizers apart."""
        hashed = hashlib.sha256(np.asarray(self._table.prompt_keys, "<u8").tobytes())
        hashed.update(self._table.columns_digest())
        sample = tokenised.digest([*self.heldout, *self.training[:_ROWS_IN_DIGEST]])
        hashed.update(
            json.dumps([sample, self._table.template, self.longest, *self._marks]).encode()
        )
        return DIGEST_PREFIX + hashed.hexdigest()

    def _prepare(self, places: range) -> list[Example]:
        examples = self._tokenise([self._table[self._row_at(place)] for place in places])
        return [self._within_padding(*pair) for pair in zip(examples, places, strict=True)]

    def _within_padding(self, example: Example, place: int) -> Example:
        """A normaliser can make more tokens than bytes. The next prompt then stands in."""
        for later in range(place + 1, place + _ROWS_AT_ONCE):
            if np.less_equal(example.lengths, self.longest).all():
                return example
            _log.warning(
                "Skipped a prompt with more tokens than bytes: %.60r", example.problem.text
            )
            (example,) = self._tokenise([self._table[self._row_at(later)]])
        raise UserError("The prompts have more tokens than bytes. Check the models' tokenizers.")

    def _row_at(self, place: int) -> int:
        while place >= len(self._kept) and len(self._unvisited):
            self._walk()
        epoch, index = divmod(place, len(self._kept))
        if epoch:
            index = tokenised.epoch_order(self._seed, epoch, len(self._kept))[index]
        return int(self._kept[index])

    def _walk(self) -> None:
        rows, self._unvisited = np.split(self._unvisited, [_ROWS_AT_ONCE])
        fitting = rows[self._lengths.fit(rows)]
        self._too_long_after.append(self._lengths.too_long())
        self._kept_before.append(len(self._kept))
        self._kept = np.concatenate([self._kept, fitting])

    def _check_first_stretch(self, visited: int) -> None:
        if not len(self._kept):
            raise self._all_too_long(visited)
        _log.info(
            "The %d prompts are tokenised as they are needed, and padded to %d tokens. If nearly "
            "all are shorter, a lower data.max_prompt_tokens makes steps faster.",
            len(self._table),
            max(self.longest),
        )
        if self.skipped:
            _log.warning(
                "Prompts longer than %s are skipped as they come up: "
                "%d found so far, and %d among %d picked at random.",
                self._limits.name,
                self.skipped,
                visited - len(self._kept),
                visited,
            )

    def _all_too_long(self, sampled: int) -> UserError:
        return UserError(
            f"Every prompt of {sampled} picked at random is longer than {self._limits.name}. "
            f"{self._limits.fix}"
        )

    def _hold_out(
        self, count: int, is_candidate_N: np.ndarray
    ) -> tuple[np.ndarray, list[Example], np.ndarray]:
        """Returns held-out rows, their examples, and the rows that repeat none of those."""
        prompt_keys, text_keys = (
            np.asarray(self._table.prompt_keys),
            np.asarray(self._table.text_keys),
        )
        distinct = np.sort(np.unique(prompt_keys, return_index=True)[1])
        is_usable_N = np.zeros_like(is_candidate_N)
        is_usable_N[self.usable(np.flatnonzero(is_candidate_N))] = True
        shuffled = tokenised.holdout_candidates(self._seed, distinct, is_usable_N)
        chosen: list[int] = []
        for start in range(0, len(shuffled), _ROWS_AT_ONCE):
            if len(chosen) >= count:
                break
            rows = shuffled[start : start + _ROWS_AT_ONCE]
            chosen += rows[self._lengths.fit(rows)][: count - len(chosen)].tolist()
            if not chosen:
                raise self._all_too_long(len(rows))
        heldout = self._tokenise([self._table[row] for row in chosen])

        # Other messages can give the same tokens, such as when the system prompt is replaced.
        alike = distinct[np.isin(text_keys[distinct], text_keys[chosen])]
        heldout_ids = {example.student_ids for example in heldout}
        examples = _TokenisedRows(self._table, alike, self._tokenise)
        same = alike[np.array([example.student_ids in heldout_ids for example in examples], bool)]
        training = np.flatnonzero(~np.isin(prompt_keys, prompt_keys[same]))
        if (len(chosen) < count and len(shuffled) == len(distinct)) or not len(training):
            raise tokenised.nothing_to_train_on(count, len(heldout_ids))
        return np.array(chosen, int), heldout, training


class _TokenisedRows(Sequence[Example]):
    def __init__(self, table: ProblemTable, rows: np.ndarray, tokenise: Tokenise) -> None:
        self._table, self._rows, self._tokenise = table, rows, tokenise

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        examples = self._tokenise([self._table[row] for row in np.atleast_1d(self._rows[index])])
        return examples if isinstance(index, slice) else examples[0]

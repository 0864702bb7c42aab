"""Decides the order in which a run draws its prompts, and which of them it holds out.

A small data set is tokenised at the start (`EagerOrder`). The prompts of a large one are tokenised
shortly before their step (`LazyOrder`).
"""

import bisect
import collections
import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from opd_jax import hosts
from opd_jax.config import templates
from opd_jax.data.examples import Example, Limits, digest, tokenise
from opd_jax.data.problem import Problem
from opd_jax.data.problem_table import ProblemTable
from opd_jax.errors import UserError
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)

DIGEST_PREFIX = "lazy:"

_HOLDOUT_STREAM, _EPOCH_STREAM = 0, 1
_ROWS_AT_ONCE = 1024
_ROWS_IN_DIGEST = 64

Tokenise = Callable[[Sequence[Problem]], list[Example]]

# The largest prompts are tokenised at the start, so that outliers do not set the padding.
_LARGEST_PROMPTS, _LARGEST_BYTES = 1024, 2**20
# Tokens that a prompt's edges may gain: a leading space, or a template's merge that is undone.
_EDGE_TOKENS = 4


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _EPOCH_STREAM, epoch]).permutation(size)


def holdout_order(seed: int, distinct: int) -> np.ndarray:
    return np.random.default_rng([seed, _HOLDOUT_STREAM]).permutation(distinct)


def _holdout_candidates(seed: int, rows: np.ndarray, is_candidate_N: np.ndarray) -> np.ndarray:
    """Shuffles the rows, and keeps the candidates among them if there are any."""
    rows = rows[holdout_order(seed, len(rows))]
    return rows[is_candidate_N[rows]] if is_candidate_N[rows].any() else rows


def _nothing_to_train_on(holdout: int, distinct: int) -> UserError:
    return UserError(
        f"data.holdout = {holdout} leaves nothing to train on: the data has {distinct} "
        "distinct usable prompts. Lower data.holdout, or set eval.every=0."
    )


class EagerOrder:
    def __init__(
        self,
        problems: Sequence[Problem],
        student: ChatFormat,
        teacher: ChatFormat,
        is_candidate_N: np.ndarray,
        *,
        seed: int,
        holdout: int,
        holdout_seed: int,
        max_prompt_tokens: int,
    ) -> None:
        self._seed = seed
        self._examples = tokenise(list(problems), student, teacher, hosts.Channel("prompts"))
        limits = Limits.of(max_prompt_tokens, student, teacher)
        rows = _within_limits(self._examples, limits)
        self.skipped = len(problems) - len(rows)
        self.longest = (
            max(len(self._examples[row].student_ids) for row in rows),
            max(len(self._examples[row].teacher_ids) for row in rows),
        )
        distinct = np.array([*{self._examples[row].student_ids: row for row in rows}.values()])
        if holdout >= len(distinct):
            raise _nothing_to_train_on(holdout, len(distinct))
        shuffled = _holdout_candidates(holdout_seed, distinct, is_candidate_N)
        self.heldout_rows = shuffled[:holdout]
        self.heldout = [self._examples[row] for row in self.heldout_rows]
        # A repeated prompt is never in both.
        held = {example.student_ids for example in self.heldout}
        self.train_on(np.array([r for r in rows if self._examples[r].student_ids not in held]))
        self.copies = len(rows) - len(self.rows) - len(self.heldout)

    def train_on(self, rows: np.ndarray) -> None:
        self.rows, self.training = rows, [self._examples[row] for row in rows]

    def usable(self, rows: np.ndarray) -> np.ndarray:
        return rows  # It has no others.

    def at(self, places: range) -> list[Example]:
        size = len(self.training)
        return [
            self.training[_epoch_order(self._seed, place // size, size)[place % size]]
            for place in places
        ]

    def digest(self) -> str:
        return digest(self.training)


def _within_limits(examples: list[Example], limits: Limits) -> list[int]:
    kept = [row for row, example in enumerate(examples) if example.fits(limits)]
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
        is_candidate_N: np.ndarray,
        *,
        seed: int,
        holdout: int,
        holdout_seed: int,
        max_prompt_tokens: int,
    ) -> None:
        self._table, self._seed = table, seed
        self._limits = Limits.of(max_prompt_tokens, student, teacher)
        self._alone = functools.partial(tokenise, student=student, teacher=teacher)
        # Every host walks the same rows in the same order, so they can share the tokenising.
        self._tokenise = functools.partial(self._alone, channel=hosts.Channel.new("prompts"))
        self._lengths = _PromptLengths(table, self._tokenise, max_prompt_tokens, teacher.wrapping)
        self.longest = self._lengths.longest()
        # What else decides the order, where it does: the digest has it.
        self._marks: list[Any] = []
        if self._lengths.narrow(self._limits.student, self._limits.teacher):
            self.longest = self._lengths.longest()
            self._marks.append([self._limits.student, self._limits.teacher])
        self.heldout_rows, self.heldout, rows = self._hold_out(
            holdout, holdout_seed, is_candidate_N
        )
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
        self._unvisited = rows[_epoch_order(self._seed, 0, len(rows))]
        self._kept = np.empty(0, rows.dtype)
        # How many rows were kept before each stretch of the walk, and were too long after it.
        self._kept_before: list[int] = []
        self._too_long_after: list[int] = []
        self._furthest_place = 0
        self._walk()
        return len(rows) - len(self._unvisited)

    @property
    def skipped(self) -> int:
        """Counts the prompts found too long up to the furthest step, however far the worker is."""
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
        """Hashes every prompt's text, and some prompts' tokens to tell tokenizers apart."""
        hashed = hashlib.sha256(np.asarray(self._table.prompt_keys, "<u8").tobytes())
        hashed.update(self._table.columns_digest())
        sample = digest([*self.heldout, *self.training[:_ROWS_IN_DIGEST]])
        hashed.update(
            json.dumps([sample, self._table.template, self.longest, *self._marks]).encode()
        )
        return DIGEST_PREFIX + hashed.hexdigest()

    def _prepare(self, places: range) -> list[Example]:
        examples = self._tokenise([self._table[self._row_at(place)] for place in places])
        return [self._within_padding(*pair) for pair in zip(examples, places, strict=True)]

    def _within_padding(self, example: Example, place: int) -> Example:
        """Returns the example, or the next if a normaliser gave it more tokens than bytes."""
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
            index = _epoch_order(self._seed, epoch, len(self._kept))[index]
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
        self, count: int, seed: int, is_candidate_N: np.ndarray
    ) -> tuple[np.ndarray, list[Example], np.ndarray]:
        """Returns held-out rows, their examples, and the rows that repeat none of those."""
        prompt_keys = np.asarray(self._table.prompt_keys)
        text_keys = np.asarray(self._table.text_keys)
        distinct = np.sort(np.unique(prompt_keys, return_index=True)[1])
        is_usable_N = np.zeros_like(is_candidate_N)
        is_usable_N[self.usable(np.flatnonzero(is_candidate_N))] = True
        shuffled = _holdout_candidates(seed, distinct, is_usable_N)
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
            raise _nothing_to_train_on(count, len(heldout_ids))
        return np.array(chosen, int), heldout, training


class _TokenisedRows(Sequence[Example]):
    def __init__(self, table: ProblemTable, rows: np.ndarray, tokenise: Tokenise) -> None:
        self._table, self._rows, self._tokenise = table, rows, tokenise

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        examples = self._tokenise([self._table[row] for row in np.atleast_1d(self._rows[index])])
        return examples if isinstance(index, slice) else examples[0]


class _PromptLengths:
    """Knows which of a large table's prompts fit the limit, and tokenises few of them to find out.

    A token covers at least one byte, so a prompt's size bounds its length.
    """

    def __init__(
        self, table: ProblemTable, tokenise: Tokenise, limit: int, teacher_template: str
    ) -> None:
        self._table, self._tokenise, self._limits_2 = table, tokenise, np.array([limit, limit])
        sizes_N = np.asarray(table.prompt_bytes).astype(np.int64)
        frame = Problem.from_text("?").with_template(table.template)
        # A template may write the problem, or a column, more than once.
        places = collections.Counter(templates.places(table.template))
        copies = max(1, sum(places[name] for name in templates.PROBLEM), *places.values())
        if table.privileged_bytes:
            frame = dataclasses.replace(frame, privileged="?")
        # For the student and the teacher.
        self._bounds_N2 = sizes_N[:, None] * copies + tokenise([frame])[0].lengths + _EDGE_TOKENS
        if teacher_template:
            places = collections.Counter(templates.places(teacher_template))
            repeats = sum(places[name] for name in templates.PROBLEM) - 1
            hints = sum(places[name] for name in templates.names(teacher_template)) - repeats - 1
            hint_sizes_N = np.asarray(table.privileged_bytes or [0]).astype(np.int64)
            added_N = sizes_N * copies * repeats + hint_sizes_N * hints
            self._bounds_N2[:, 1] += added_N + _EDGE_TOKENS * (repeats + hints)
            sizes_N = sizes_N + added_N
        self._bounds_N2[np.asarray(table.with_kwargs, np.int64)] = limit + 1
        self._measured_N = np.zeros(len(table), bool)

        largest = np.argsort(-sizes_N, kind="stable")[:_LARGEST_PROMPTS]
        largest = largest[np.cumsum(sizes_N[largest]) - sizes_N[largest] < _LARGEST_BYTES]
        expected = self._bounds_N2[largest]
        self._measure(largest)
        if (self._bounds_N2[largest] > expected).any():
            # This tokenizer or chat template adds text of its own, so sizes prove nothing.
            self._bounds_N2[~self._measured_N] = limit + 1

    def narrow(self, student: int, teacher: int) -> bool:
        """Lowers the two models' limits if that rules out a further prompt, and says if it does."""
        limits_2 = np.array([student, teacher])
        if (limits_2 == self._limits_2).all():
            return False
        doubtful = np.flatnonzero((self._bounds_N2 > limits_2).any(1) & ~self._measured_N)
        for start in range(0, len(doubtful), _LARGEST_PROMPTS):
            self._measure(doubtful[start : start + _LARGEST_PROMPTS])
        if is_narrower := ((self._bounds_N2 > limits_2).any(1) & ~self._over(slice(None))).any():
            self._limits_2 = limits_2
        return bool(is_narrower)

    def fit(self, rows: np.ndarray) -> np.ndarray:
        """Tells whether each row is within the limit for both models."""
        self._measure(rows[~self._measured_N[rows] & self._over(rows)])
        return ~self._over(rows)

    def too_long(self) -> int:
        """Counts the prompts that have been found to be over the limit."""
        return int(self._over(np.flatnonzero(self._measured_N)).sum())

    def longest(self) -> tuple[int, int]:
        """Returns lengths that no prompt within the limit exceeds."""
        possible_N = ~self._measured_N | ~self._over(slice(None))
        student, teacher = self._bounds_N2[possible_N].max(0, initial=0).clip(max=self._limits_2)
        return int(student), int(teacher)

    def _over(self, rows: np.ndarray | slice) -> np.ndarray:
        return (self._bounds_N2[rows] > self._limits_2).max(1)

    def _measure(self, rows: np.ndarray) -> None:
        if len(rows):
            examples = self._tokenise([self._table[row] for row in rows])
            self._bounds_N2[rows] = [example.lengths for example in examples]
            self._measured_N[rows] = True

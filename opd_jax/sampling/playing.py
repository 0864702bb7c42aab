"""Plays episodes in lockstep: the device writes a turn of each, and their environments answer.

Each host runs its share of the environments, and all hosts learn every result.
"""

import dataclasses
import functools
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data.examples import Example, Limits
from opd_jax.data.problem import Problem
from opd_jax.environments import EnvironmentPool, Turn
from opd_jax.errors import UserError
from opd_jax.sampling.generator import Generator, fitted_width
from opd_jax.text.chat import ChatFormat
from opd_jax.types import DecodeCounts, Rows, Sampled

_log = logging.getLogger(__name__)

# Fewer episodes than this save less than their shape costs to compile.
_FEWEST_EPISODES = 4


class Move(NamedTuple):
    """This is one turn of one episode, and so one row of training."""

    example: Example
    # How many entries of the history had to go for the prompt to fit.
    dropped_history: int
    ids_T: np.ndarray
    logprobs_T: np.ndarray
    entropy_T: np.ndarray
    truncated: bool
    answer: Turn


@dataclasses.dataclass
class Episode:
    seed: int
    # What the environment said last.
    latest: Turn
    moves: list[Move] = dataclasses.field(default_factory=list)
    # It ended at a prompt that was over the limit even with no history.
    overflowed: bool = False

    def outcome(self) -> dict[str, Any]:
        """Returns what is kept of it. A lost episode is no success."""
        latest, kinds = self.latest, [move.answer.kind for move in self.moves]
        return {
            "seed": self.seed,
            "kind": next(filter(None, (latest.kind, *kinds)), ""),
            "success": latest.success,
            "score": latest.score,
            "turns": len(self.moves),
            "invalid_actions": sum(not move.answer.valid for move in self.moves),
            "failure": latest.failure,
            "overflowed": self.overflowed,
        }


class Played(NamedTuple):
    episodes: list[Episode]
    # For which the device had nothing to do: environments, tokenising, and the hosts' exchange.
    waited_seconds: float
    decoded: DecodeCounts

    @property
    def moves(self) -> list[Move]:
        return [move for episode in self.episodes for move in episode.moves]


class _Prompt(NamedTuple):
    text: str
    student_ids: Sequence[int]
    teacher_ids: Sequence[int]
    dropped_history: int


def open_pool(settings: schema.Environment, options: Mapping[str, Any]) -> EnvironmentPool:
    return EnvironmentPool(
        settings.name,
        options,
        history=settings.history,
        workers=settings.workers,
        timeout_seconds=settings.timeout_seconds,
    )


def of_turn(sampling: schema.Sampling, running: int) -> schema.Sampling:
    """Returns how so many of `sampling`'s episodes take a turn: as all, or as a quarter of them."""
    quarter = sampling.rows // 4
    count = quarter if quarter >= max(running, _FEWEST_EPISODES) else sampling.rows
    return dataclasses.replace(sampling, prompts=count, group_size=1)


def losses(outcomes: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Counts the episodes that ended early, by cause."""
    return {
        "failed": sum(row["failure"] is not None for row in outcomes),
        "overflowed": sum(row["overflowed"] for row in outcomes),
    }


@dataclasses.dataclass(frozen=True)
class Player:
    pool: EnvironmentPool
    student: ChatFormat
    # None if no teacher will read the turns.
    teacher: ChatFormat | None
    max_turns: int
    max_prompt_tokens: int

    def play(
        self, seeds: Sequence[int], student: Generator, sampling: schema.Sampling, first: int = 0
    ) -> Played:
        """Plays up to `sampling.rows` episodes, which are numbered from `first`."""
        numbered = dict(enumerate(seeds, first))
        own = set(hosts.share(list(numbered)))
        episodes = {number: Episode(seed, Turn()) for number, seed in numbered.items()}
        started, writing_seconds, decoded = time.perf_counter(), 0.0, DecodeCounts()
        heard = self._told_to_all(self.pool.reset({n: numbered[n] for n in sorted(own)}))
        for turn in range(self.max_turns + 1):
            prompts: dict[int, _Prompt] = {}
            for number, (answer, prompt) in heard.items():
                episodes[number].latest = answer
                if not answer.done and turn < self.max_turns:
                    episodes[number].overflowed = prompt is None
                    prompts |= {number: prompt} if prompt else {}
            if not prompts:
                break

            examples = {number: _example(prompt) for number, prompt in prompts.items()}
            before = time.perf_counter()
            rows, counts = self._sample(student.substream(turn), sampling, examples)
            decoded = decoded.plus(counts)
            writing_seconds += time.perf_counter() - before
            written = {number: _row(rows, row) for row, number in enumerate(prompts)}
            texts = {
                number: self.student.decode((ids_T if truncated else ids_T[:-1]).tolist())
                for number, (ids_T, _, _, truncated) in written.items()
                if number in own
            }
            heard = self._told_to_all(self.pool.step(texts))
            for number, prompt in prompts.items():
                move = examples[number], prompt.dropped_history, *written[number], heard[number][0]
                episodes[number].moves.append(Move(*move))
        _warn_of_losses(list(episodes.values()), self._limits)
        waited_seconds = time.perf_counter() - started - writing_seconds
        return Played(list(episodes.values()), waited_seconds, decoded)

    def _sample(
        self, student: Generator, sampling: schema.Sampling, examples: Mapping[int, Example]
    ) -> Sampled:
        prompts = [example.student_ids for example in examples.values()]
        width = fitted_width(max(map(len, prompts)), self.max_prompt_tokens)
        turn = of_turn(sampling, len(prompts))
        # As at the first turn, a game's episodes may all see the same.
        shares = sampling.group_size > 1 and turn.prompts == sampling.rows
        return student(prompts, turn, width, list(examples), distinct=sampling.prompts * shares)

    def require_a_start(self, seeds: Sequence[int]) -> None:
        """Losing every episode before its first turn is a mistake, and no accident."""
        for seed in seeds:
            (turn,) = self.pool.reset({0: seed}).values()
            if self._longest_that_fit({0: turn.prompts}):
                return
        cause = "its reset ends the episode at once. Return an Observation that is not done"
        if turn.failure:
            cause = f"{turn.failure.rstrip('.')}. Call its reset directly to find the fault"
        elif turn.prompts:
            cause = f"the first prompt is longer than {self._limits.name}. {self._limits.fix[:-1]}"
        raise UserError(f"None of {len(seeds)} episodes in the environment could start: {cause}.")

    def _told_to_all(self, own: Mapping[int, Turn]) -> dict[int, tuple[Turn, _Prompt | None]]:
        """Returns every host's answers in the episodes' order, each with its next prompt."""
        prompts = self._longest_that_fit({number: turn.prompts for number, turn in own.items()})
        told = [
            (number, dataclasses.asdict(turn) | {"prompts": ()}, prompts.get(number))
            for number, turn in own.items()
        ]
        everything = sorted(item for share in hosts.all_gather(told) for item in share)
        return {
            number: (Turn(**fields | {"prompts": ()}), prompt and _Prompt(*prompt))
            for number, fields, prompt in everything
        }

    @functools.cached_property
    def _limits(self) -> Limits:
        return Limits.of(self.max_prompt_tokens, self.student, self.teacher or self.student)

    def _longest_that_fit(self, forms: Mapping[int, Sequence[str]]) -> dict[int, _Prompt]:
        """Each form of a prompt has one entry of history fewer than the one before."""
        chosen: dict[int, _Prompt] = {}
        for dropped in range(max(map(len, forms.values()), default=0)):
            texts = {
                n: f[dropped] for n, f in forms.items() if n not in chosen and len(f) > dropped
            }
            if not texts:
                break
            ours = _encoded(self.student, texts.values())
            theirs = _encoded(self.teacher, texts.values()) if self.teacher else ours
            for (number, text), *ids in zip(texts.items(), ours, theirs, strict=True):
                if len(ids[0]) <= self._limits.student and len(ids[1]) <= self._limits.teacher:
                    chosen[number] = _Prompt(text, ids[0], ids[1], dropped)
        return chosen


def _encoded(chat: ChatFormat, texts: Iterable[str]) -> list[list[int]]:
    """An observation is always a message, even one that opens as the chat template does."""
    problems = [Problem.from_text(text).for_teacher(chat.wrapping) for text in texts]
    return chat.encode([problem.messages for problem in problems])


def _example(prompt: _Prompt) -> Example:
    ids = tuple(prompt.student_ids), tuple(prompt.teacher_ids)
    return Example(Problem.from_text(prompt.text), *ids)


def _row(rows: Rows, row: int) -> tuple[Any, Any, Any, bool]:
    ids_T, logprobs_T, entropy_T = (
        np.array(x_RT[row, : rows.lengths_R[row]])
        for x_RT in (rows.ids_RT, rows.logprobs_RT, rows.entropy_RT)
    )
    return ids_T, logprobs_T, entropy_T, bool(rows.truncated_R[row])


def _warn_of_losses(episodes: Sequence[Episode], limits: Limits) -> None:
    if failures := [episode.latest.failure for episode in episodes if episode.latest.failure]:
        _log.warning(
            "%d of %d episodes were lost to their environment. The first: %s",
            *(len(failures), len(episodes), failures[0]),
        )
    if overflowed := sum(episode.overflowed for episode in episodes):
        _log.warning(
            "%d of %d episodes ended at a prompt longer than %s, even with no history. %s",
            *(overflowed, len(episodes), limits.name, limits.fix),
        )

"""This decides which of the teacher's responses are kept, and counts the others by reason."""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from opd_jax import hosts, storage
from opd_jax.config import schema
from opd_jax.data import attempts, encoding, grader_identity
from opd_jax.data.attempts import SharedGrades
from opd_jax.data.problem import Problem
from opd_jax.data.response_rows import ResponseRows
from opd_jax.grading import GraderPool, rewards
from opd_jax.teacher_data.write_folder import JsonRows
from opd_jax.text.chat import ChatFormat

_log = logging.getLogger(__name__)

# A response is dropped for the first of these that holds. Beside each, what keeps more.
REASONS = {
    "looping": "raise write.max_looping, or rollout.temperature",
    "unfinished": "raise rollout.max_new_tokens, or set write.drop_unfinished=False",
    "empty": "check the teacher's chat template and stop tokens",
    "wrong": "ask for \\boxed{} in data.template, or set write.drop_wrong=False; a grader's number "
    "counts as right from 1",
    "surplus": "raise write.max_per_problem",
}
_RUN_TOKENS = 16
_PROBLEMS_SAMPLED = 10_000


def looping_share(ids: Sequence[int]) -> float:
    """Returns the share of tokens that end a run of 16 which has come at least twice before.

    Short runs recur more and more as any text grows, and sound reasoning writes a long one twice:
    it restates the problem, or copies its draft into the answer. One long passage that is written
    three times scores about 0.33.
    """
    runs = collections.Counter(zip(*(ids[i:] for i in range(_RUN_TOKENS)), strict=False))
    return sum(count - 2 for count in runs.values() if count > 2) / max(len(ids), 1)


@dataclasses.dataclass
class _Candidate:
    index: int
    row: dict[str, Any]
    reason: str | None
    reward: float = -math.inf


class Sorted(NamedTuple):
    kept: JsonRows
    dropped: JsonRows


class Filters:
    """These sort the responses to the first `count` of `problems`."""

    def __init__(
        self, settings: schema.Settings, problems: Sequence[Problem], count: int, chat: ChatFormat
    ) -> None:
        self._settings, self._problems, self._count, self._chat = settings, problems, count, chat
        self._row = ResponseRows(settings.data, settings.eval.grader is not None)
        self._coverage: attempts.Coverage = "none"
        if settings.write.drop_wrong:
            sample = problems[: count : -(-count // _PROBLEMS_SAMPLED)]
            self._coverage = attempts.coverage(sample, settings.eval)
        self.counts: collections.Counter[str] = collections.Counter()
        # Of the responses that a user's grader has graded, kept or not.
        self.rewards = rewards.Means()

    def try_grader(self) -> None:
        problems = itertools.islice(self._problems, self._count)
        attempts.try_grader(self._settings.eval, self._chat, [(problems, self._coverage)])

    def identity(self) -> dict[str, Any]:
        """Returns all that decides the two files, given the samples."""
        data, own = self._settings.data, self._settings.eval
        problems = itertools.islice(self._problems, self._count)
        return dataclasses.asdict(self._settings.write) | {
            "graded": self._coverage,
            "grader": grader_identity.label(own.grader),
            "grade_seconds": own.grade_seconds,
            "references_digest": grader_identity.references_digest(problems, own.grader),
            "columns": [data.prompt_key, data.answer_key, data.privileged_key],
        }

    def __call__(self, batches: Iterable[JsonRows], graders: GraderPool) -> Iterator[Sorted]:
        """One batch is graded while the next is sampled."""
        own = self._settings
        if own.write.drop_wrong and own.eval.grade is None and self._coverage == "none":
            _log.warning(
                "The references are mostly prose, so no response is dropped as wrong. To grade "
                "them, set eval.grader, or eval.grade=True."
            )
        pending = None
        for batch in batches:
            if pending:
                yield self._finish(*pending)
            pending = self._begin(batch, graders)
        if pending:
            yield self._finish(*pending)

    def _begin(
        self, batch: JsonRows, graders: GraderPool
    ) -> tuple[list[_Candidate], list[_Candidate], SharedGrades]:
        write, candidates, graded, submitted = self._settings.write, [], [], []
        for sample in batch:
            problem = self._problems[sample["index"]]
            ids, truncated = sample["response_ids"], sample["truncated"]
            attempt = attempts.attempt(self._chat, problem, ids, truncated)
            faults = {
                "looping": looping_share(ids) > write.max_looping,
                "unfinished": write.drop_unfinished and (truncated or attempt.conclusion is None),
                "empty": not attempt.response.strip(),
            }
            reason = next((name for name, holds in faults.items() if holds), None)
            row = self._row(problem, encoding.response_text(self._chat, problem, ids, truncated))
            candidates.append(_Candidate(sample["index"], row, reason))
            if not reason and attempts.is_covered(problem, self._coverage):
                graded.append(candidates[-1])
                submitted.append(attempt)
        return candidates, graded, SharedGrades(graders, submitted, hosts.Channel("scores"))

    def _finish(
        self, candidates: list[_Candidate], graded: list[_Candidate], grades: SharedGrades
    ) -> Sorted:
        for candidate, grade in zip(graded, rewards.settled(grades.result()), strict=True):
            if self._settings.eval.grader:
                self.rewards.add([grade])
                fields = {"reward": grade.reward, "parts": grade.parts, "feedback": grade.feedback}
                candidate.row["teacher_grade"] = storage.strict(fields)
            if grade.correct:
                candidate.reward = grade.reward
            else:
                candidate.reason = "wrong"
                candidate.row |= {"extracted": grade.extracted, "status": grade.status}
        result, most = Sorted([], []), self._settings.write.max_per_problem
        kept: collections.Counter[int] = collections.Counter()
        # The best of a problem's responses stay, and among equals the first.
        for candidate in sorted(candidates, key=lambda candidate: -candidate.reward):
            if not candidate.reason and 0 < most <= kept[candidate.index]:
                candidate.reason = "surplus"
            elif not candidate.reason:
                kept[candidate.index] += 1
        for candidate in candidates:
            if candidate.reason:
                result.dropped.append(candidate.row | {"reason": candidate.reason})
                self.counts[f"dropped_{candidate.reason}"] += 1
            else:
                result.kept.append(candidate.row)
        self.counts.update(
            problems=len({candidate.index for candidate in candidates}),
            problems_kept=len(kept),
            responses=len(candidates),
            graded=len(graded),
            kept=len(result.kept),
        )
        return result

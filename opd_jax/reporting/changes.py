"""Measures how each evaluation's main score changed, and whether that may be noise."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opd_jax import storage
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation import statistics
from opd_jax.evaluation.scores import MEAN
from opd_jax.evaluation.statistics import Estimate
from opd_jax.reporting.runs import Track, find_breakdown, mapping, read_json

# The most that is read of one track's answers.
ANSWER_BYTES = 128 * 2**20
HELD_OUT, HELD_OUT_ACCURACY = "eval/kl", "eval/accuracy"
_MAIN_SCORES = ("pass@1", "success", "kl")

# By problem: the sum of its scores, and of their weights.
_Sums = dict[Any, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ScoreChange(Estimate):
    is_paired: bool

    @property
    def sign(self) -> int:
        """Returns 1 for a rise, -1 for a fall, and 0 within the noise."""
        return (self.low > 0) - (self.high < 0)


class SavedAnswers:
    """Reads each file once, until the budget is spent."""

    def __init__(self) -> None:
        self._left, self._sums = ANSWER_BYTES, dict[tuple[Path, str], _Sums]()
        self.was_short = False

    def sums(self, path: Path, score: str) -> _Sums:
        """Returns the sums by problem, which are empty if the answers cannot be had."""
        if (path, score) not in self._sums:
            rows = self._read(path)
            # The held-out responses have both scores.
            for kind in {score, "kl", "accuracy"} if path.stem == "holdout" else {score}:
                try:
                    self._sums[path, kind] = _sum(rows, kind)
                except (AttributeError, KeyError, TypeError):
                    self._sums[path, kind] = {}
        return self._sums[path, score]

    def _read(self, path: Path) -> list[dict[str, Any]]:
        try:
            fits = (size := storage.size(path)) <= self._left
            self._left -= size * fits
            self.was_short |= not fits
            return storage.read_json_lines(path) if fits else []
        except OSError:
            return []


def _sum(rows: Sequence[dict[str, Any]], score: str) -> _Sums:
    sums: _Sums = collections.defaultdict(lambda: np.zeros(2))
    for row in rows:
        value = row.get("correct" if score in ("pass@1", "accuracy") else score)
        weight = row.get("kl_tokens", len(row["response_ids"])) if score == "kl" else 1
        problem = row.get("index"), row.get("seed"), str(row.get("problem")), str(row.get("answer"))
        grader = str(row.get("grader")) if score == "accuracy" else ""
        if value is not None:
            sums[*problem, grader] += (value * weight, weight)
    return dict(sums)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoreHistory:
    """This follows a source's main score along one track."""

    track: Track
    metric: str
    answers: SavedAnswers
    # For the mean of several sources.
    parts: Sequence["ScoreHistory"] = ()

    @property
    def source(self) -> str:
        return self.metric.removeprefix("eval/").rpartition("/")[0]

    @property
    def kind(self) -> str:
        return self.metric.rpartition("/")[2]

    @property
    def is_accuracy(self) -> bool:
        return self.kind != "kl"

    @property
    def is_benchmark(self) -> bool:
        """Returns whether it is of the kind that `eval.teacher` scores."""
        return self.is_accuracy and bool(self.source)

    @property
    def title(self) -> str:
        if not self.source:
            return "Held-out accuracy" if self.is_accuracy else "Held-out KL"
        if self.parts:
            return "Mean accuracy of the benchmarks"
        if self.kind == "success":
            return "Success in the environment"
        return f"{'Accuracy' if self.is_accuracy else 'KL'} on {self.source}"

    @property
    def last(self) -> int:
        return max(self.track.metrics[self.metric])

    @functools.cached_property
    def first(self) -> int:
        """Returns the earliest step whose evaluation is like the last.

        A resume can change `eval.*`.
        """
        wanted = self._conditions(self.last)
        return next(s for s in self.track.metrics[self.metric] if self._conditions(s) == wanted)

    @functools.cached_property
    def change(self) -> ScoreChange | None:
        """It is None for a run that broke down, whose scores say nothing of what it learnt."""
        if self.first == self.last or find_breakdown(self.track):
            return None
        return self.minus(self, self.first)

    @property
    def progress(self) -> int:
        """Returns 1 for better, -1 for worse, and 0 if neither is shown."""
        return self.change.sign * (1 if self.is_accuracy else -1) if self.change else 0

    @property
    def teacher(self) -> Estimate | None:
        name = f"eval/{self.source}/teacher_{self.kind}"
        steps = [step for step in self.track.metrics.get(name, ()) if step >= self.first]
        return _logged(self.track, name, steps[-1]) if steps else None

    @property
    def gap_recovery(self) -> float | None:
        return self.track.metrics.get(f"eval/{self.source}/gap_recovery", {}).get(self.last)

    @property
    def lacks_gap(self) -> bool:
        """Returns whether the teacher's interval reaches down to that of the first score."""
        teacher = self.teacher if self.gap_recovery is None else None
        return teacher is not None and teacher.low <= self.at(self.first).high

    def at(self, step: int) -> Estimate:
        logged = _logged(self.track, self.metric, step)
        if self.source or not (sums := self._sums(step)):
            return logged
        # Training logs no interval for the held-out prompts.
        totals, weights = np.array(list(sums.values())).T
        if self.is_accuracy:
            return dataclasses.replace(statistics.rate(totals / weights), value=logged.value)
        return dataclasses.replace(statistics.ratio(totals, weights, minimum=0), value=logged.value)

    def minus(self, other: "ScoreHistory", step: int) -> ScoreChange | None:
        """Returns the last evaluation minus `other` at `step`, or None if they are unlike."""
        if self.parts:
            return self._mean_minus(other, step)
        problems = self._conditions(self.last).get("prompts_digest")
        is_alike = other is self or (
            problems and problems == other._conditions(step).get("prompts_digest")
        )
        if self.kind == "success" and not is_alike:  # A seed is a game only in one environment.
            return None
        own, theirs = self._sums(self.last), other._sums(step)
        if own and own.keys() == theirs.keys():
            (a, m), (b, n) = (np.array([sums[key] for key in own]).T for sums in (own, theirs))
            if self.is_accuracy:
                paired = statistics.rate_difference(a / m, b / n)
            else:
                paired = statistics.ratio_difference((a, m), (b, n))
            return ScoreChange(**vars(paired), is_paired=True)
        if (own and theirs) or not is_alike:
            return None
        # Each side's margins add in quadrature, as for separate sets of problems.
        new, old = self.at(self.last), other.at(step)
        value = new.value - old.value
        low = value - math.hypot(new.value - new.low, old.high - old.value)
        high = value + math.hypot(new.high - new.value, old.value - old.low)
        return ScoreChange(value, low, high, is_paired=False) if math.isfinite(low + high) else None

    def _mean_minus(self, other: "ScoreHistory", step: int) -> ScoreChange | None:
        if [part.metric for part in self.parts] != [part.metric for part in other.parts]:
            return None
        changes = [
            own.minus(theirs, step) if step in theirs.track.metrics[theirs.metric] else None
            for own, theirs in zip(self.parts, other.parts, strict=True)
        ]
        known = [change for change in changes if change]
        if len(known) < len(changes):
            return None
        mean = statistics.mean_of_benchmarks(known)
        return ScoreChange(**vars(mean), is_paired=all(change.is_paired for change in known))

    def _folder(self, step: int) -> Path:
        return self.track.run.path / "eval" / str(step) / self.track.task

    def _sums(self, step: int) -> _Sums:
        path = folders.answers_path(self._folder(step), self.source or "holdout")
        return self.answers.sums(path, self.kind)

    def _conditions(self, step: int) -> dict[str, Any]:
        """Returns the problems, their sampling and their grader."""
        if not self.source:
            return {}
        record = read_json(self._folder(step) / folders.RECORD)
        sources, grading = mapping(record.get("sources")), mapping(record.get("grading"))
        own = {
            name: mapping(sources[name]) | mapping(grading.get(name))
            for name in sources
            if mapping(sources[name]).get("graded", True) or not self.parts
        }
        return own if self.parts else own.get(self.source, {})


def main_scores(track: Track) -> list[ScoreHistory]:
    """Returns the benchmarks' mean if there is one, each source, and then the held-out scores."""
    answers = SavedAnswers()
    held_out = [name for name in (HELD_OUT_ACCURACY, HELD_OUT) if name in track.metrics]
    names = [
        name
        for name in sorted(track.metrics.keys() - held_out)
        if name.startswith("eval/") and name.rpartition("/")[2] in _MAIN_SCORES
    ]
    scores = [ScoreHistory(track, name, answers) for name in names + held_out]
    # The held-out scores have no logged interval to fall back on, so they get the budget first.
    for score in reversed(scores):
        if score.source != MEAN:
            _ = score.change
    sources = [score for score in scores if score.source != MEAN]
    for mean in (score for score in scores if score.source == MEAN):
        parts = [s for s in sources if s.kind == mean.kind and s.last == mean.last]
        if len(parts) > 1:
            return [dataclasses.replace(mean, parts=parts), *sources]
    return sources if len(sources) > 1 else scores


def _logged(track: Track, name: str, step: int) -> Estimate:
    low, high = (track.metrics.get(name + end, {}) for end in ("_low", "_high"))
    return Estimate(track.metrics[name][step], low.get(step, -math.inf), high.get(step, math.inf))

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
from opd_jax.evaluation import seeds, statistics
from opd_jax.evaluation.scores import MEAN, Score
from opd_jax.evaluation.statistics import Estimate
from opd_jax.reporting.runs import Track, find_breakdown, mapping, read_json

# The most that is read of one track's answers.
ANSWER_BYTES = 128 * 2**20
_HELD_OUT_SCORES = ("accuracy", "reward", "kl")
_MAIN_SCORES = ("pass@1", "success", "reward", "kl")


@dataclasses.dataclass(frozen=True)
class ScoreChange(Estimate):
    is_paired: bool

    @property
    def sign(self) -> int:
        """Returns 1 for a rise, -1 for a fall, and 0 within the noise."""
        return (self.low > 0) - (self.high < 0)


class SavedAnswers:
    """Reads each file of one run once, until the budget is spent."""

    def __init__(self) -> None:
        self._left, self._scores = ANSWER_BYTES, dict[Path, dict[str, Score | None]]()
        self.was_short = False

    def score(self, path: Path, kind: str) -> Score | None:
        """Returns None if the answers cannot be had."""
        if path not in self._scores:
            rows = self._read(path)
            kinds = _HELD_OUT_SCORES if path.stem == folders.HELD_OUT else _MAIN_SCORES
            self._scores[path] = {own: _score(rows, own) for own in kinds}
        return self._scores[path].get(kind)

    def _read(self, path: Path) -> list[dict[str, Any]]:
        try:
            fits = (size := storage.size(path)) <= self._left
            self._left -= size * fits
            self.was_short |= not fits
            return storage.read_json_lines(path) if fits else []
        except OSError:
            return []


def _score(rows: Sequence[dict[str, Any]], kind: str) -> Score | None:
    """Unlike `scores.of_problems`, it takes whatever rows a running or damaged job has left."""
    sums: dict[Any, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    try:
        for row in rows:
            if (
                value := row.get("correct" if kind in ("pass@1", "accuracy") else kind)
            ) is not None:
                weight = row.get("kl_tokens", len(row["response_ids"])) if kind == "kl" else 1
                problem = (str(row.get(key)) for key in ("index", "seed", "problem", "answer"))
                grader = "" if kind == "kl" else str(row.get("grader"))
                sums[*problem, grader] += (value * weight, weight)
    except (AttributeError, KeyError, TypeError):
        return None
    if not sums:
        return None
    totals, weights = np.array(list(sums.values())).T
    if kind == "kl":
        return Score(list(sums), totals, weights)
    if kind == "reward":
        return Score(list(sums), totals / weights, minimum=-math.inf)
    return Score(list(sums), totals / weights, is_rate=True)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoreHistory:
    """This follows a source's main score along one track."""

    track: Track
    metric: str
    # Of each of the track's members.
    answers: Sequence[SavedAnswers]
    # For the mean of several sources.
    parts: Sequence["ScoreHistory"] = ()

    @property
    def source(self) -> str:
        return self.metric.removeprefix("eval/").rpartition("/")[0]

    @property
    def kind(self) -> str:
        return self.metric.rpartition("/")[2]

    @property
    def is_kl(self) -> bool:
        return self.kind == "kl"

    @property
    def is_share(self) -> bool:
        return self.kind not in ("kl", "reward")

    @property
    def is_benchmark(self) -> bool:
        """Returns whether it is of the kind that `eval.teacher` scores."""
        return self.is_share and bool(self.source)

    @property
    def noun(self) -> str:
        return {"kl": "KL", "reward": "reward"}.get(self.kind, "accuracy")

    @property
    def title(self) -> str:
        if not self.source:
            return f"Held-out {self.noun}"
        if self.parts:
            return f"Mean {self.noun} of the benchmarks"
        if self.kind == "success":
            return "Success in the environment"
        return f"{self.noun[0].upper()}{self.noun[1:]} on {self.source}"

    @property
    def last(self) -> int:
        return max(self.track.metrics[self.metric])

    @functools.cached_property
    def first(self) -> int:
        """Returns the earliest step whose evaluation is like the last.

        A resume can change `eval.*`.
        """
        wanted = self.conditions(self.last)
        return next(s for s in self.track.metrics[self.metric] if self.conditions(s) == wanted)

    @functools.cached_property
    def change(self) -> ScoreChange | None:
        """It is None for a run that broke down, whose scores say nothing of what it learnt."""
        if self.first == self.last or find_breakdown(self.track):
            return None
        return self.minus(self, self.first)

    @property
    def progress(self) -> int:
        """Returns 1 for better, -1 for worse, and 0 if neither is shown."""
        return self.direction(self.change)

    def direction(self, change: ScoreChange | None) -> int:
        return change.sign * (-1 if self.is_kl else 1) if change else 0

    @property
    def teacher(self) -> Estimate | None:
        name = f"eval/{self.source}/teacher_{self.kind}"
        steps = [step for step in self.track.metrics.get(name, ()) if step >= self.first]
        return _logged(self.track, name, steps[-1]) if steps else None

    @property
    def gap_recovery(self) -> float | None:
        recovered = self.track.metrics.get(f"eval/{self.source}/gap_recovery", {})
        return recovered.get(self.last) if self.is_share else None

    @property
    def lacks_gap(self) -> bool:
        """Returns whether the teacher's interval reaches down to that of the first score."""
        teacher = self.teacher if self.gap_recovery is None else None
        return teacher is not None and teacher.low <= self.at(self.first).high

    def by_seed(self, step: int) -> list[float]:
        return [own.metrics[self.metric][step] for own in self.track.seeds]

    def at(self, step: int) -> Estimate:
        """The interval covers the seeds too, if there are several."""
        logged = _logged(self.track, self.metric, step)
        # Training logs no interval for most held-out scores.
        is_enough = math.isfinite(logged.low) and not self.track.seeds
        if not is_enough and (saved := self._saved(step)):
            return dataclasses.replace(seeds.mean(saved), value=logged.value)
        each = [_logged(own, self.metric, step) for own in self.track.seeds]
        return statistics.across_seeds(logged, each).within(*self._limits)

    def has_other_problems(self, other: "ScoreHistory") -> bool:
        """Says whether the saved answers show that the runs of the two differ in problems."""
        own, theirs = self._saved(self.last), other._saved(other.last)
        return bool(own and theirs) and not seeds.are_alike(own, theirs)

    def minus(self, other: "ScoreHistory", step: int) -> ScoreChange | None:
        """Returns the last evaluation minus `other` at `step`, or None if they are unlike."""
        if [part.metric for part in self.parts] != [part.metric for part in other.parts]:
            return None
        if self.parts and not self.track.seeds and not other.track.seeds:
            return self._mean_minus(other, step)
        problems = self._problems(self.last)
        is_alike = other is self or (all(problems) and problems == other._problems(step))
        if self.kind == "success" and not is_alike:  # A seed is a game only in one environment.
            return None
        own, theirs = self._saved(self.last), other._saved(step)
        if own and theirs:
            paired = seeds.difference(own, theirs) if seeds.pair_wholly(own, theirs) else None
            return ScoreChange(**vars(paired), is_paired=True) if paired else None
        if not is_alike:
            return None
        # Each side's margins add in quadrature, as for separate sets of problems.
        new, old = self.at(self.last), other.at(step)
        value = new.value - old.value
        low = value - math.hypot(new.value - new.low, old.high - old.value)
        high = value + math.hypot(new.high - new.value, old.value - old.low)
        return ScoreChange(value, low, high, is_paired=False) if math.isfinite(low + high) else None

    def _mean_minus(self, other: "ScoreHistory", step: int) -> ScoreChange | None:
        """Within one run each, the benchmarks whose answers were read can be paired alone."""
        changes = [
            own.minus(theirs, step) if step in theirs.track.metrics[theirs.metric] else None
            for own, theirs in zip(self.parts, other.parts, strict=True)
        ]
        known = [change for change in changes if change]
        if len(known) < len(changes):
            return None
        mean = statistics.mean_of_benchmarks(known)
        return ScoreChange(**vars(mean), is_paired=all(change.is_paired for change in known))

    @property
    def _limits(self) -> tuple[float, float]:
        return -math.inf if self.kind == "reward" else 0, 1 if self.is_share else math.inf

    def _saved(self, step: int) -> seeds.Runs:
        """Returns nothing unless every run's answers can be had."""
        found = {}
        for track, answers in zip(self.track.members, self.answers, strict=True):
            sources = [part.source or folders.HELD_OUT for part in self.parts or [self]]
            paths = [folders.answers_path(track.folder(step), source) for source in sources]
            scores = [score for path in paths if (score := answers.score(path, self.kind))]
            if len(scores) < len(paths):
                return {}
            found[track.setting("seed")] = scores
        return found

    def _problems(self, step: int) -> list[str | None]:
        return [part.conditions(step).get("prompts_digest") for part in self.parts or [self]]

    def conditions(self, step: int) -> dict[str, Any]:
        """Returns the problems, their sampling and their grader."""
        if not self.source:
            return {}
        record = read_json(self.track.folder(step) / folders.RECORD)
        sources, grading = mapping(record.get("sources")), mapping(record.get("grading"))
        own = {
            name: mapping(sources[name]) | mapping(grading.get(name))
            for name in sources
            if mapping(sources[name]).get("graded", True) or not self.parts
        }
        return own if self.parts else own.get(self.source, {})


def main_scores(track: Track, answers: Sequence[SavedAnswers] = ()) -> list[ScoreHistory]:
    """Returns the benchmarks' means if there are any, each source, and then the held-out scores.

    `answers` are what has been read already, for each of the track's members.
    """
    answers = answers or [SavedAnswers() for _ in track.members]
    held_out = [name for kind in _HELD_OUT_SCORES if (name := f"eval/{kind}") in track.metrics]
    names = [
        name
        for name in sorted(track.metrics.keys() - held_out)
        if name.startswith("eval/") and name.rpartition("/")[2] in _MAIN_SCORES
    ]
    scores = [ScoreHistory(track, name, answers) for name in names + held_out]
    scores = [score for score in scores if not _repeats_accuracy(score)]
    sources = [score for score in scores if score.source != MEAN]
    # The held-out scores have no logged interval to fall back on, so they get the budget first.
    for score in reversed(sources):
        _ = score.change
    means = []
    for mean in (score for score in scores if score.source == MEAN):
        parts = [s for s in sources if s.source and s.kind == mean.kind and s.last == mean.last]
        if len(parts) > 1:
            means.append(dataclasses.replace(mean, parts=parts))
    return [*means, *sources] if len(sources) > 1 else scores


def _repeats_accuracy(score: ScoreHistory) -> bool:
    """The reward of a grader of right and wrong does."""
    metrics, own = score.track.metrics, score.track.metrics[score.metric]
    shares = metrics.get(f"eval/{score.source}/pass@1" if score.source else "eval/accuracy", {})
    return score.kind == "reward" and all(
        math.isclose(value, shares.get(step, math.nan)) for step, value in own.items()
    )


def _logged(track: Track, name: str, step: int) -> Estimate:
    low, high = (track.metrics.get(name + end, {}) for end in ("_low", "_high"))
    return Estimate(track.metrics[name][step], low.get(step, -math.inf), high.get(step, math.inf))

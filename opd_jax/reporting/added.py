"""Finds the evaluations that the `eval` command added to a workdir, and what they differ from."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opd_jax.evaluation import folder as folders
from opd_jax.evaluation import seeds
from opd_jax.reporting import changes, groups
from opd_jax.reporting.changes import ScoreChange, ScoreHistory
from opd_jax.reporting.runs import Track, is_number, mapping, read_json

_SAMPLING = ("samples", *folders.SAMPLING)


class AddedScore(NamedTuple):
    model: str
    score: ScoreHistory
    sampling: str
    change: ScoreChange | None
    # What the change is from.
    baseline: str

    @property
    def place(self) -> str:
        track = self.score.track
        if track.seeds:
            return "evaluated for each seed"
        folder = track.folder(0)
        names = folder.parts[-2 if folder.parent.name == "eval" else -3 :]
        return "/".join((track.run.name.removesuffix(f"/{track.run.stage}"), *names))


def scores(track: Track, trained: Mapping[Track, Sequence[ScoreHistory]]) -> list[AddedScore]:
    """Returns the main scores. `trained` has those of training, for the track and its seeds.

    Each is set against the run's first evaluation on the same problems, or else against an added
    one of the untrained student. What every seed of a group has is pooled.
    """
    alike = collections.defaultdict(list)
    for member in track.members:
        for model, described, own in _tracks(member):
            alike[model, described].append((member, own))
    found = []
    for (model, _), pairs in alike.items():
        if track.seeds and [member for member, _ in pairs] == list(track.seeds):
            pairs = [(track, groups.mean([own for _, own in pairs], track.group_name))]
        found += [(model, owner, s) for owner, own in pairs for s in changes.main_scores(own)]
    result = []
    for model, owner, score in found:
        baselines = [(f"step {own.first:,}", own) for own in trained[owner]]
        if model != (student := owner.setting("student.model")):
            baselines += [
                ("the untrained student", s) for *key, s in found if key == [student, owner]
            ]
        result.append(AddedScore(model, score, _sampling(score), *_change(score, baselines)))
    return result


def unfinished(track: Track) -> list[Path]:
    return [folder for folder in _folders(track) if folders.is_unfinished(folder)]


def _folders(track: Track) -> list[Path]:
    """An evaluation of tasks has a folder for each. One of no task goes to the first task."""
    found = []
    for workdir in track.run.evaluated_in:
        for folder in sorted(workdir.glob("eval/*")):
            if folder.name.isdecimal() and workdir == track.run.path:
                continue
            if track.task and (folder / track.task / folders.RECORD).exists():
                found.append(folder / track.task)
            elif track.task == min(track.run.tasks, default=""):
                found.append(folder)
                inside = sorted(path.parent for path in folder.glob(f"*/{folders.RECORD}"))
                found += [path for path in inside if path.name not in track.run.tasks]
    return found


def _tracks(track: Track) -> Iterator[tuple[str, str, Track]]:
    """Yields each one's model, how it was scored, and a track that has its metrics at step 0."""
    for folder in _folders(track):
        record = read_json(folder / folders.RECORD)
        metrics = {k: {0: v} for k, v in mapping(record.get("metrics")).items() if is_number(v)}
        if metrics and record.get("sources"):
            model = seeds.model_name(str(record.get("model")), track.run.evaluated_in[-1])
            own = dataclasses.replace(track, metrics=metrics, steps=[], not_finite={}, added=folder)
            yield model, json.dumps([record["sources"], record.get("grading")]), own


def _change(
    score: ScoreHistory, baselines: Sequence[tuple[str, ScoreHistory]]
) -> tuple[ScoreChange | None, str]:
    for name, base in baselines:
        if base.metric == score.metric and (change := score.minus(base, base.first)):
            is_alike = _judging(score, 0) == _judging(base, base.first)
            return change, name + ", which was sampled or graded otherwise" * (not is_alike)
    return None, ""


def _judging(score: ScoreHistory, step: int) -> list[Any]:
    return [
        [part.conditions(step).get(key) for key in (*_SAMPLING, "grader")]
        for part in score.parts or [score]
    ]


def _sampling(score: ScoreHistory) -> str:
    conditions = {} if score.parts else score.conditions(0)
    return ", ".join(f"{key} {conditions[key]}" for key in _SAMPLING if key in conditions)

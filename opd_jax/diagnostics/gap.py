"""Gap recovery is how much of the teacher's lead at step 0 the student has made up."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from opd_jax.evaluation.scores import MEAN

# An evaluation's metrics, as `eval/<source>/<score>`.
Scores = Mapping[str, Any]

_MAIN_SCORES = ("pass@1", "success")


def of_teacher(teacher: Scores) -> dict[str, float]:
    """Returns the teacher's main scores, under the names that they have beside the student's."""
    return {
        f"eval/{source}/teacher_{score}{end}": teacher[f"eval/{source}/{score}{end}"]
        for source, score in _main_scores(teacher)
        for end in ("", "_low", "_high")
    }


def recovery(now: Scores, start: Scores, teacher: Scores) -> dict[str, float]:
    """Returns it where the teacher's interval is above the student's, since noise divides badly."""
    found = {}
    for source, score in _main_scores(teacher):
        name = f"eval/{source}/{score}"
        if name in now and name in start and teacher[f"{name}_low"] > start[f"{name}_high"]:
            gain, lead = now[name] - start[name], teacher[name] - start[name]
            found[f"eval/{source}/gap_recovery"] = gain / lead
    return found


def only(sources: Collection[str], scores: Scores, student: Scores) -> Scores:
    """Returns the scores of `sources`, and their mean if it covers the same as the student's."""
    kept = set(sources)
    if _averaged(scores) == _averaged(student) <= kept:
        kept.add(MEAN)
    return {name: value for name, value in scores.items() if name.split("/")[1] in kept}


def _averaged(scores: Scores) -> set[str]:
    return {source for source, score in _main_scores(scores) if score == "pass@1"} - {MEAN}


def _main_scores(scores: Scores) -> Iterator[tuple[str, str]]:
    for name in scores:
        source, _, score = name.removeprefix("eval/").partition("/")
        if score in _MAIN_SCORES:
            yield source, score

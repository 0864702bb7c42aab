"""This module takes the paired difference between two evaluations."""

import collections
import logging
from pathlib import Path
from typing import Any

from opd_jax import storage
from opd_jax.errors import UserError
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation import scores

_log = logging.getLogger(__name__)

# A problem is known by its text and reference, and by how often those came before.
_Problems = dict[tuple[str, str | None, int], list[scores.Row]]


def compare(before: str | Path, after: str | Path) -> dict[str, scores.Estimates]:
    """Returns `after` minus `before`, by source and score, on the problems that both have.

    Each is an evaluation's folder, such as `runs/math/eval/100`, or a workdir for its latest.
    """
    places = [_locate(storage.locate(path)) for path in (before, after)]
    _log.info("%s minus %s", places[1], places[0])
    earlier, later = map(_settings_by_source, places)
    for source in sorted(earlier.keys() ^ later.keys()):
        _log.warning("Only one of the two has the source %s, so it is left out.", source)

    by_source = {}
    for source in (source for source in earlier if source in later):
        old, new = (_problems(place, source) for place in places)
        shared = [key for key in old if key in new]
        if len(shared) < max(len(old), len(new)):
            _log.warning(
                "%s: the two have %d and %d problems, of which %d are the same and are compared.",
                *(source, len(old), len(new), len(shared)),
            )
        for key in ("samples", "temperature", "top_p", "top_k", "max_new_tokens", "grader"):
            if earlier[source][key] != later[source][key]:
                _log.warning(
                    "%s: %s was %s, then %s.", source, key, earlier[source][key], later[source][key]
                )
        if shared:
            first, second = (scores.of_problems([p[key] for key in shared]) for p in (old, new))
            by_source[source] = {
                name: second[name].minus(score)
                for name, score in first.items()
                # Another grader can have graded other problems.
                if name in second and len(second[name].values) == len(score.values)
            }
    if not by_source:
        raise UserError(
            f"{places[0]} and {places[1]} share no problems under one source's name. "
            "Evaluate both models with the same eval.sources."
        )
    return scores.with_mean(by_source)


def _settings_by_source(folder: Path) -> dict[str, dict[str, Any]]:
    record = folders.read_record(folder)
    return {name: own | record["grading"][name] for name, own in record["sources"].items()}


def _locate(path: Path) -> Path:
    for record in (*path.glob(f"eval/*/*/{folders.RECORD}"), *path.glob(f"*/{folders.RECORD}")):
        if record.parent.parent.name != "eval":
            raise UserError(f"{path} has several tasks. Name one's folder, such as {record.parent}")
    if folders.is_unfinished(path):
        raise UserError(f"The evaluation in {path} is unfinished. Run its command again.")
    if folders.read_record(path):
        return path
    found = [f for f in sorted(path.glob("eval/*")) if "metrics" in folders.read_record(f)]
    if not found:
        raise UserError(
            f"{path} holds no finished evaluation of eval.sources. Give a folder such as "
            "runs/NAME/eval/0, or the workdir that holds it."
        )
    if len(found) > 1 and any(map(folders.is_standalone, found)):
        names = ", ".join(map(str, found))
        raise UserError(f"{path} holds several evaluations. Name one of: {names}")
    return found[0] if len(found) == 1 else max(found, key=lambda folder: int(folder.name))


def _problems(folder: Path, source: str) -> _Problems:
    path, described = folders.answers_path(folder, source), folders.read_record(folder)["sources"]
    rows = storage.read_json_lines(path)
    if len(rows) != described[source]["problems"] * described[source]["samples"]:
        raise UserError(f"{path} is missing answers. Run its evaluation again.")
    problems: _Problems = {}
    seen: collections.Counter[tuple[str, str | None]] = collections.Counter()
    for samples in scores.by_problem(rows):
        if "seed" in samples[0]:  # A seed is the same game only in the same environment.
            key = str(samples[0]["seed"]), described[source]["prompts_digest"]
        else:
            key = samples[0]["problem"], samples[0]["answer"]
        problems[(*key, seen[key])] = samples
        seen[key] += 1
    return problems

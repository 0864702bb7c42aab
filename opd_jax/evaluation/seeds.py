"""Runs that differ only in their seed repeat one experiment. This finds and pools them.

Intervals here cover the choice of problems and of seeds. For a single run they cover the problems.
"""

import contextlib
import dataclasses
import itertools
import re
import string
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opd_jax import storage
from opd_jax.config.files import dotted_items
from opd_jax.errors import UserError
from opd_jax.evaluation import statistics
from opd_jax.evaluation.scores import Score
from opd_jax.evaluation.statistics import Estimate

# By seed, a run's score on each of the benchmarks whose mean is wanted. That is usually just one.
Runs = Mapping[Any, Sequence[Score]]
# What is known of a run besides its seed. Repeats agree wherever both have an entry.
Experiment = dict[Hashable, Any]

# Seeds, and the keys and sections that change no score.
_IGNORED = {"seed", "data.holdout_seed", "origin", "log", "checkpoint", "export", "doctor"}
_IGNORED |= {"profile", "eval.show"}
# A record's digests of users' code. Those of data and models are not among them, since a repeat may
# hold out other prompts, or start from what its own earlier stage has made.
_CODE = re.compile(r"_fingerprint\.source$|rewards\..* (responses\.hook|eval\.grader)$")


def flattened(record: Any) -> dict[str, Any]:
    """Returns the values of a stored config or record by dotted key, and none of a damaged one."""
    return dict(dotted_items(record, deep=True)) if isinstance(record, dict) else {}


def experiment(workdir: Path, record: Mapping[str, Any]) -> Experiment:
    """Returns the settings and the code of a run, and of the stages before it.

    `record` is the workdir's config.json.
    """
    configs, workdir = [record.get("config")], storage.absolute(workdir)
    code = _trained_with(record)
    if workdir.parent.name == "stages":
        # A stage's own config names the earlier stages' outputs by paths, which differ by run.
        ledger = storage.read_object(workdir.parent.parent / "config.json").get("stages", {})
        if workdir.name in (order := ledger.get("order", ())):
            earlier = order[: order.index(workdir.name)]
            configs = [ledger["begun"].get(n, {}).get("config") for n in (*earlier, workdir.name)]
            for place, name in enumerate(earlier):
                code |= {(place, key): own for key, own in _of_stage(workdir.parent / name).items()}
    return code | {"settings": [_deciding(config) for config in configs]}


def _deciding(config: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in flattened(config).items()
        if not {own := re.sub(r"^tasks\.[^.]+\.", "", key), own.partition(".")[0]} & _IGNORED
    }


def _trained_with(record: Mapping[str, Any]) -> Experiment:
    """Returns the digests of each task's objective, hook, grader, optimiser and environment."""
    flat = flattened(record)
    code: Experiment = {key: value for key, value in flat.items() if _CODE.search(key)}
    for key, value in flat.items():
        owner, _, field = key.rpartition(".")
        if owner.endswith("_fingerprint") and field == "program":
            # It sees edits to helpers too, but each version of JAX traces another.
            code[key, str(flat.get(f"{owner}.jax_version"))] = value
        elif field == "prompts_digest" and (owner or not record.get("tasks")):
            shared = flat.get("config.environment.name")
            if flat.get(f"config.{owner}.environment.name", shared):
                code[key] = value
    return code


def _of_stage(folder: Path) -> Experiment:
    """Returns the digests of what a stage trained with, or chose the teacher's responses by."""
    with contextlib.suppress(UserError):  # A damaged record tells nothing.
        if record := storage.read_object(folder / "config.json"):
            return _trained_with(record)
        if written := flattened(storage.read_object(folder / "write" / "record.json")):
            return {"grader": written.get("filters.drop_wrong") and written.get("filters.grader")}
    return {}


def model_name(model: str, workdir: Path) -> str:
    """Names a model in the workdir by its place there, such as `export`, which all seeds share."""
    _, is_inside, place = f"/{model}".rpartition(f"/{storage.absolute(workdir).name}/")
    return place.rstrip("/") if is_inside else model


def grouped(runs: Sequence[tuple[Experiment, Any]]) -> list[list[int]]:
    """Groups the places of runs, given as their experiments and seeds.

    A run with no seed stays alone, and a seed that comes again is no new evidence for its group.
    """
    groups: list[list[int]] = []
    for place, run in enumerate(runs):
        for group in groups:
            if all(_repeats(*run, *runs[other]) for other in group):
                group.append(place)
                break
        else:
            groups.append([place])
    return groups


def _repeats(own: Experiment, seed: Any, other: Experiment, other_seed: Any) -> bool:
    is_new = seed != other_seed and None not in (seed, other_seed)
    return is_new and all(own[key] == other[key] for key in own.keys() & other.keys())


def name_of(names: Sequence[str], others: Sequence[str]) -> str:
    """Returns a pattern such as `topk-*` if it fits these names and no others, or else a list."""
    start = _common_start(names)
    end = _common_start([name[len(start) :][::-1] for name in names])[::-1]
    fits_others = any(n.startswith(start) and n.endswith(end) for n in others if n not in names)
    if len(set(names)) == 1 or fits_others or not start + end:
        return ", ".join(dict.fromkeys(names))
    return f"{start}*{end}"


def _common_start(texts: Sequence[str]) -> str:
    """It does not end inside a number."""
    alike = itertools.takewhile(lambda own: len(set(own)) == 1, zip(*texts, strict=False))
    return "".join(own[0] for own in alike).rstrip(string.digits)


def mean(runs: Runs) -> Estimate:
    """Estimates the mean score of the runs, which need not have had the same problems."""

    def of(chosen: Sequence[Sequence[Score]]) -> Estimate:
        return statistics.mean_of_benchmarks([own.estimate() for own in _pooled(chosen)])

    every = list(runs.values())
    found = statistics.across_seeds(of(every), [of([run]) for run in every])
    return found.within(*every[0][0].limits)


def difference(later: Runs, earlier: Runs) -> Estimate | None:
    """Estimates one mean minus another, on the problems that `shared` leaves. There may be none."""
    later, earlier = shared(later, earlier)
    ours, theirs = list(later.values()), list(earlier.values())
    if not all(score.problems for run in ours for score in run):
        return None

    def of(new: Sequence[Sequence[Score]], old: Sequence[Sequence[Score]]) -> Estimate:
        pairs = zip(_pooled(new), _pooled(old), strict=True)
        return statistics.mean_of_benchmarks([own.minus(other) for own, other in pairs])

    if later.keys() == earlier.keys():
        groups = [[of([later[seed]], [earlier[seed]]) for seed in later]]
    else:
        groups = [[of([run], theirs) for run in ours], [of(ours, [run]) for run in theirs]]
    found = statistics.across_seeds(of(ours, theirs), *groups)
    return found.within(*ours[0][0].limits_of_difference(theirs[0][0]))


def shared(later: Runs, earlier: Runs) -> tuple[Runs, Runs]:
    """Keeps the problems that can be paired.

    If both sides have the same seeds, those are the problems that a seed has on both. Otherwise
    they are those that every run has.
    """

    def common(run: Sequence[Score], seed: Any) -> Iterator[Score]:
        rivals = [*later.values(), *earlier.values()]
        if later.keys() == earlier.keys():
            rivals = [later[seed], earlier[seed]]
        for own, *others in zip(run, *rivals, strict=True):
            kept = set(own.problems).intersection(*(other.problems for other in others))
            yield own.only([problem for problem in own.problems if problem in kept])

    new, old = ({s: [*common(run, s)] for s, run in side.items()} for side in (later, earlier))
    return new, old


def pair_wholly(later: Runs, earlier: Runs) -> bool:
    """Says whether `shared` keeps every problem."""
    if later.keys() != earlier.keys():
        return are_alike(later, earlier)
    return all(are_alike({seed: later[seed]}, {seed: earlier[seed]}) for seed in later)


def are_alike(*sides: Runs) -> bool:
    """Says whether every run had the same problems."""
    every = [[set(score.problems) for score in run] for side in sides for run in side.values()]
    return all(own == every[0] for own in every)


def _pooled(runs: Sequence[Sequence[Score]]) -> list[Score]:
    return [_averaged(scores) if scores[1:] else scores[0] for scores in zip(*runs, strict=True)]


def _averaged(scores: Sequence[Score]) -> Score:
    """Averages each problem over the runs that had it."""
    first, place_of = scores[0], dict[Hashable, int]()
    places = [place_of.setdefault(name, len(place_of)) for s in scores for name in s.problems]
    # Each run's weights are scaled to one sum, so that longer responses do not count for more.
    pairs = [
        np.c_[s.values, np.ones(len(s.values))]
        if s.weights is None
        else np.c_[s.values, s.weights] / (s.weights.sum() or np.nan)
        for s in scores
    ]
    values, weights = (np.bincount(places, column) for column in np.concatenate(pairs).T)
    if first.weights is None:
        return dataclasses.replace(first, problems=list(place_of), values=values / weights)
    return dataclasses.replace(first, problems=list(place_of), values=values, weights=weights)

"""This module takes the paired difference between evaluations, each of one run or several seeds."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from opd_jax import storage
from opd_jax.errors import UserError
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation import saved, scores, seeds
from opd_jax.evaluation.saved import SavedEvaluation
from opd_jax.evaluation.statistics import Estimate

_log = logging.getLogger(__name__)

_Location: TypeAlias = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Side:
    """This is one evaluation, or the same one in each of several runs."""

    name: str
    # By seed. Where that is unknown, a path stands for it.
    by_seed: Mapping[Any, SavedEvaluation]

    @property
    def sources(self) -> list[str]:
        first, *others = self.by_seed.values()
        return [name for name in first.sources if all(name in own.sources for own in others)]

    def scores(self, source: str) -> list[str]:
        first, *others = (own.sources[source].scores for own in self.by_seed.values())
        return [name for name in first if all(name in own for own in others)]

    def runs(self, sources: Sequence[str], score: str) -> seeds.Runs:
        return {
            seed: [own.sources[source].scores[score] for source in sources]
            for seed, own in self.by_seed.items()
        }


def compare(
    before: _Location | Iterable[_Location], after: _Location | Iterable[_Location]
) -> dict[str, scores.Estimates]:
    """Returns `after` minus `before`, by source and score, on the problems that both have.

    Each side is an evaluation's folder, a workdir for its latest, or a list of those that differ
    only in seed. Each difference has a `value`, and a 95% interval from `low` to `high`. The
    held-out prompts are the source `holdout`.
    """
    sides = []
    for given in (before, after):
        paths = _paths([given] if isinstance(given, str | os.PathLike) else given)
        if not paths:
            raise UserError("compare got an empty list. Give one evaluation or more on each side.")
        runs = [_identity(path) for path in paths]
        if len(seeds.grouped([run for run in runs if run[1] is not None])) > 1:
            raise UserError(
                f"{', '.join(map(str, paths))} are not seeds of one experiment. Runs in one list "
                "must each have another seed, and otherwise the same settings and code."
            )
        sides.append(_side(paths))
    _log.info("%s minus %s", sides[1].name, sides[0].name)
    return difference(*sides)


def sides(given: Sequence[str]) -> list[Side]:
    """Groups more than two folders by their runs' settings. One group gives its start and end."""
    paths = _paths(given)
    if len(paths) == 2:
        return [_side([path]) for path in paths]
    groups = [[paths[n] for n in own] for own in seeds.grouped([*map(_identity, paths)])]
    if len(groups) > 1:
        return [_side(group, paths) for group in groups]
    if len(_common_steps(paths)) < 2:
        raise UserError(
            "These runs differ only in seed, and have one evaluation in common, so there is "
            "nothing to compare it with. Add the runs of another setting, or of another step."
        )
    return [_side(paths, choose=min), _side(paths)]


def means(side: Side) -> dict[str, scores.Estimates]:
    return _table([side], lambda sources, score: seeds.mean(side.runs(sources, score)))


def difference(before: Side, after: Side) -> dict[str, scores.Estimates]:
    _warn_of_differences(before, after)
    is_one_each = len(before.by_seed) == len(after.by_seed) == 1
    if not is_one_each and before.by_seed.keys() != after.by_seed.keys():
        _log.info("The two do not have the same seeds, so only the problems are paired.")
    by_source = _table(
        [before, after],
        lambda *score: seeds.difference(after.runs(*score), before.runs(*score)),
    )
    if not by_source:
        raise UserError(
            f"{before.name} and {after.name} share no problems under one source's name. Evaluate "
            "both with the same eval.sources, or train both with the same data.holdout_seed."
        )
    return by_source


def _table(
    sides: Sequence[Side], estimate: Callable[[Sequence[str], str], Estimate | None]
) -> dict[str, scores.Estimates]:
    """Estimates each score that all have, and the benchmarks' mean accuracies."""
    by_source = {}
    for source in (name for name in sides[0].sources if name in sides[-1].sources):
        names = [name for name in sides[0].scores(source) if name in sides[-1].scores(source)]
        if own := {name: found for name in names if (found := estimate([source], name))}:
            by_source[source] = own
    # A seed's luck is the same on every benchmark, so their mean is taken within each run.
    benchmarks = {name: own for name, own in by_source.items() if name != folders.HELD_OUT}
    graded = [name for name, own in benchmarks.items() if "pass@1" in own]
    if names := list(scores.with_mean(benchmarks).get(scores.MEAN, ())):
        by_source[scores.MEAN] = {n: found for n in names if (found := estimate(graded, n))}
    return by_source


def _warn_of_differences(before: Side, after: Side) -> None:
    every = [*before.by_seed.values(), *after.by_seed.values()]
    for source in dict.fromkeys(name for own in every for name in own.sources):
        if not all(source in own.sources for own in every):
            if source != folders.HELD_OUT:  # Only training has it.
                _log.warning("Not every evaluation has the source %s, so it is left out.", source)
            continue
        first, *others = (own.sources[source].conditions for own in every)
        for key, was in first.items():
            for now in dict.fromkeys(own[key] for own in others if own[key] != was):
                _log.warning("%s: %s was %s, then %s.", source, key, was, now)
        # Every problem has a length, and every game has turns.
        score = "length" if "length" in before.scores(source) else "turns"
        if score not in after.scores(source):
            continue
        old, new = (side.runs([source], score) for side in (before, after))
        if not seeds.are_alike(old, new):
            _log.warning(
                "%s: the runs had different problems. The two sides have %s and %s, of which %s "
                "are the same%s and are compared.",
                *(source, _sizes(old), _sizes(new), _sizes(seeds.shared(new, old)[0])),
                " within each seed" * (old.keys() == new.keys() and len(old) > 1),
            )


def _sizes(runs: seeds.Runs) -> str:
    sizes = [len(score.problems) for (score,) in runs.values()]
    return f"{min(sizes)} to {max(sizes)}" if len(set(sizes)) > 1 else str(sizes[0])


def _paths(given: Iterable[_Location]) -> list[Path]:
    return [storage.locate(os.fspath(path)) for path in given]


def _identity(path: Path) -> tuple[seeds.Experiment, Any]:
    """Returns what the same evaluation of another seed has in common with it, and its own seed."""
    own = SavedEvaluation(saved.evaluations(path)[0])
    if not own.workdir or own.setting("seed") is None:
        return {}, None
    place = None
    if own.folder == path:
        folder = storage.absolute(path).parent if own.task else storage.absolute(path)
        model = folders.read_record(path).get("model")
        place = own.task, seeds.model_name(model, own.workdir) if model else folder.name
    return seeds.experiment(own.workdir, own.run) | {"place": place}, own.setting("seed")


def _side(
    paths: Sequence[Path], among: Sequence[Path] = (), choose: Callable[[list[int]], int] = max
) -> Side:
    """`among` are all the folders that were grouped. A workdir then stands for its training."""
    name = seeds.name_of([*map(str, paths)], [*map(str, among)])
    if (len(paths) > 1 or among) and (steps := _common_steps(paths)):
        step = choose(steps)
        if choose is max and any(max(_common_steps([path])) > step for path in paths):
            _log.warning("Step %d is the latest that all of %s have evaluated.", step, name)
        found = [SavedEvaluation(path / "eval" / str(step)) for path in paths]
        name += f" at step {step}"
    else:
        found = [SavedEvaluation(_latest(path)) for path in paths]
        name = seeds.name_of([str(own.folder) for own in found], [*map(str, among)])
    by_seed = {
        storage.absolute(own.folder) if (seed := own.setting("seed")) is None else seed: own
        for own in found
    }
    return Side(f"{name} ({len(by_seed)} seeds)" if len(by_seed) > 1 else name, by_seed)


def _common_steps(workdirs: Sequence[Path]) -> list[int]:
    """Returns the steps at which the training of every one has evaluated."""
    steps = (
        {int(f.name) for f in saved.evaluations(path) if f != path and f.name.isdecimal()}
        for path in workdirs
    )
    return sorted(set.intersection(*steps))


def _latest(path: Path) -> Path:
    every = saved.evaluations(path)
    found = [folder for folder in every if folders.read_record(folder)] or every
    if len(found) > 1 and any(map(folders.is_standalone, found)):
        names = ", ".join(map(str, every))
        raise UserError(f"{path} holds several evaluations. Name one of: {names}")
    return found[0] if len(found) == 1 else max(found, key=lambda folder: int(folder.name))

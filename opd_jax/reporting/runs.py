"""Reads a workdir without taking its lock, and tells whether its run broke down."""

import collections
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opd_jax import storage
from opd_jax.errors import UserError
from opd_jax.evaluation import seeds
from opd_jax.reporting import wording

# A metric's finite values, by step in ascending order.
Series = dict[int, float]

_RESULTS = ("metrics.jsonl", "config.json", "doctor.json")
# An odd batch can overflow. So many steps in a row are no accident.
_LASTING_STEPS = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """A run is a workdir, or one stage of it."""

    name: str
    path: Path
    record: dict[str, Any]
    # By dotted key.
    config: dict[str, Any]
    rows: dict[int, dict[str, Any]]
    alarms: list[dict[str, Any]]
    findings: list[dict[str, Any]]
    experiment: seeds.Experiment
    # The workdirs whose `eval/` the `eval` command may have added to.
    evaluated_in: list[Path]
    stage: str = ""

    @property
    def tasks(self) -> list[str]:
        return sorted({key.split(".")[1] for key in self.config if key.startswith("tasks.")})

    @property
    def step(self) -> int:
        return max(self.rows, default=0)

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.get("steps", 0) and not self.has_failed

    @property
    def has_failed(self) -> bool:
        """Says whether training ended because its latest step was unsound."""
        return bool(self.rows.get(self.step, {}).get("train/failed"))


@dataclasses.dataclass(frozen=True, eq=False)
class Track:
    """A track is one task of one run, or the mean of several seeds, and a line in each chart.

    Its metrics' names lack the task.
    """

    number: int
    run: Run
    task: str
    metrics: dict[str, Series]
    # The steps that trained this task.
    steps: list[int]
    # Of the metrics that any sound model has, the steps at which each was not finite.
    not_finite: dict[str, list[int]]
    # For a mean: its runs' tracks, their common name, and the runs left out as broken down.
    seeds: Sequence["Track"] = ()
    group_name: str = ""
    lost: Sequence[str] = ()
    # For an evaluation that the `eval` command added: its folder.
    added: Path | None = None

    @property
    def members(self) -> Sequence["Track"]:
        return self.seeds or [self]

    def folder(self, step: int) -> Path:
        """Returns the folder of its evaluation at this step."""
        return self.added or self.run.path / "eval" / str(step) / self.task

    def ends_not_finite(self, name: str) -> bool:
        return max(self.not_finite.get(name, [-1])) > max(self.metrics.get(name, [-1]))

    @property
    def title(self) -> str:
        name = self.group_name or self.run.name
        return f"{name}: {self.task}" if self.task else name

    @property
    def name(self) -> str:
        return f"{self.title} ({len(self.seeds)} seeds)" if self.seeds else self.title

    @property
    def alarms(self) -> list[dict[str, Any]]:
        return [row for row in self.run.alarms if row.get("task") in (None, "", self.task)]

    def setting(self, key: str, default: Any = None) -> Any:
        config = self.run.config
        return config.get(f"tasks.{self.task}.{key}", config.get(key, default))


def read(workdirs: Sequence[Path]) -> list[Run]:
    runs = []
    for workdir, name in zip(workdirs, _names(workdirs), strict=True):
        with storage.explaining_access(workdir):
            runs += _read_workdir(workdir, name)
    return runs


def tracks(runs: Sequence[Run]) -> list[Track]:
    found: list[Track] = []
    for run in runs:
        tasks = run.tasks
        found += [
            _track(number, run, task, tasks)
            for number, task in enumerate(tasks or [""], len(found))
        ]
    return found


def read_json(path: Path) -> dict[str, Any]:
    """Returns the file's object, which is empty if the file is missing or damaged."""
    try:
        return mapping(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _read_workdir(workdir: Path, name: str) -> list[Run]:
    if ledger := mapping(read_json(workdir / "config.json").get("stages")):
        return _read_stages(workdir, name, ledger)
    if not any((workdir / file).exists() for file in _RESULTS):
        inside = sorted(str(path.parent) for path in workdir.glob("*/metrics.jsonl"))
        raise UserError(
            f"{workdir} holds no run: it has none of {', '.join(_RESULTS)}. Give the --workdir "
            f"that the run was started with{f', such as {inside[0]}' if inside else ''}."
        )
    return [_read_run(workdir, name)]


def _read_stages(workdir: Path, name: str, ledger: Mapping[str, Any]) -> list[Run]:
    """Reads the training stages that have begun.

    The last also has the doctor's findings on the rest, and the whole workdir's evaluations.
    """
    begun = mapping(ledger.get("begun"))
    runs = [
        _read_run(workdir / "stages" / stage, f"{name}/{stage}", stage)
        for stage in ledger.get("order", ())
        if mapping(begun.get(stage)).get("command") == "train"
    ]
    if not runs:
        raise UserError(f"No training stage has begun in {workdir}. Run report again once one has.")
    runs[-1].evaluated_in.append(workdir)
    for finding in _objects(read_json(workdir / "doctor.json").get("findings")):
        own = next((run for run in runs if run.stage == finding.get("stage")), runs[-1])
        own.findings.append(finding)
    return runs


def _read_run(path: Path, name: str, stage: str = "") -> Run:
    record = read_json(path / "config.json")
    rows: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for row in _objects(storage.read_json_lines(path / "metrics.jsonl")):
        if isinstance(step := row.pop("step", None), int):
            rows[step] |= row
    return Run(
        name,
        path,
        record,
        seeds.flattened(record.get("config")),
        dict(sorted(rows.items())),
        _objects(storage.read_json_lines(path / "alarms.jsonl")),
        _objects(read_json(path / "doctor.json").get("findings")),
        seeds.experiment(path, record),
        [path],
        stage,
    )


def _objects(rows: Any) -> list[dict[str, Any]]:
    return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []


def _names(workdirs: Sequence[Path]) -> list[str]:
    """Returns as few of each path's last folders as tell them all apart."""
    paths = [storage.absolute(path).parts for path in workdirs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]).lstrip(os.sep) for parts in paths]
        if len(set(names)) == len(names):
            return names
    raise UserError("A workdir is given twice. Name each one once.")


def _track(number: int, run: Run, task: str, tasks: Sequence[str]) -> Track:
    metrics: dict[str, Series] = collections.defaultdict(dict)
    not_finite: dict[str, list[int]] = collections.defaultdict(list)
    steps = []
    for step, row in run.rows.items():
        # A step's plain names belong to the tasks that it trained, unless one has claimed them.
        is_own = not task or f"train/{task}/loss" in row
        if is_own and "train/loss" in row:
            steps.append(step)
        for name, value in row.items():
            group, *rest = name.split("/", 2)
            owner = rest[0] if len(rest) == 2 and rest[0] in tasks else None
            is_claimed = any("/".join([group, own, *rest]) in row for own in tasks)
            if owner != task and not (owner is None and is_own and not is_claimed):
                continue
            name = f"{group}/{rest[1]}" if owner else name
            if _is_not_finite(name, value, row, metrics.get(name, {})):
                not_finite[name].append(step)
            elif is_number(value):
                metrics[name][step] = value
    return Track(number, run, task, dict(metrics), steps, dict(not_finite))


def _is_not_finite(name: str, value: Any, row: Mapping[str, Any], earlier: Series) -> bool:
    """Tells a value that was not finite from one that was undefined. The log has null for both."""
    if name in ("train/loss", "train/grad_norm"):
        return not is_number(value) and bool(row.get("train/tokens"))
    if name.startswith("eval/") and name.endswith("/kl"):
        # Training never brings a KL to exactly 0. That is two models at a floor that hid NaN.
        return not is_number(value) or (value == 0 and any(earlier.values()))
    return name in ("rollout/entropy", "eval/loss", "eval/length") and not is_number(value)


class Breakdown(NamedTuple):
    headline: str
    reasons: list[str]


def find_breakdown(track: Track) -> Breakdown | None:
    """Tells from the log whether the run broke down. If so, none of its scores is progress."""
    lasting = {
        name: steps
        for name, steps in track.not_finite.items()
        if track.ends_not_finite(name)
        and (not name.startswith("train/") or steps[-_LASTING_STEPS:] == _last_steps(track))
    }
    reasons = [describe_not_finite(name, steps) for name, steps in lasting.items()]
    if _skipped_every_update(track):
        cause = (
            "Look for NaN in both models, and in the objective if it is your own."
            if track.not_finite
            else "No position had a loss. Check mask.strings, mask.tokens and mask.stop."
        )
        headline = "The run skipped every update, so the student learnt nothing."
        return Breakdown(headline, [*reasons, cause])
    if track.run.has_failed and not lasting:
        cause = "Its student diverged, could not learn, or disagreed with its own sampler."
        return Breakdown(f"The run failed at step {track.run.step:,}.", [cause])
    if not lasting:
        return None
    if not lasting.keys() & track.metrics.keys():
        return Breakdown("A model's outputs were never finite.", reasons)
    advice = "Do not use its last weights. Train again with a lower optimizer.learning_rate."
    return Breakdown("The run diverged.", [*reasons, advice])


def describe_not_finite(name: str, steps: list[int]) -> str:
    more = f" and at {wording.counted(len(steps) - 1, 'later step')}" if steps[1:] else ""
    return f"{name} was not finite at step {steps[0]:,}{more}."


def _last_steps(track: Track) -> list[int] | None:
    return track.steps[-_LASTING_STEPS:] if len(track.steps) >= _LASTING_STEPS else None


def _skipped_every_update(track: Track) -> bool:
    """The count that it reads is the whole run's, of all its tasks."""

    def skipped(step: int) -> float:
        return track.run.rows.get(step, {}).get("train/skipped_updates") or 0

    updates = track.setting("train.updates_per_rollout", 1)
    return bool(track.steps) and all(skipped(s) - skipped(s - 1) >= updates for s in track.steps)

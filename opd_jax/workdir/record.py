"""A workdir belongs to one run. Its config.json says which, and no other may write there."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opd_jax import hosts, keeping, storage
from opd_jax.config import files, overrides, schema, validation
from opd_jax.data.reading import locations
from opd_jax.errors import UserError, redacted
from opd_jax.evaluation import folder as folders
from opd_jax.workdir import migrations
from opd_jax.workdir.migrations import FORMAT_VERSION
from opd_jax.workdir.paths import ELSEWHERE, has_content

_log = logging.getLogger(__name__)

_OUTPUTS = ("metrics.jsonl", "checkpoints", "rollouts", "eval", "export")
_PACKAGES = ("opd_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")
# Keys and sections that leave what is learnt unchanged, up to rounding.
_FREE = {"steps", "origin", "mesh", "checkpoint", "eval", "log", "export", "write"}
_FREE |= {"alarms", "doctor", "rollout.cache_share", "rollout.draft_tokens"}
_FREE |= {"rollout.slots", "rollout.tensor", "train.microbatch_tokens", "train.remat", "profile"}
# These are compared by what they lead to, so that files can move.
_INPUTS = ("student.model", "teacher.model", "reference.model", "data.source")
_FREE |= {*_INPUTS, "data.holdout", "data.ignore_columns", "environment.name"}
_FREE |= {
    f"environment.{key}" for key in ("workers", "timeout_seconds", "eval_options", "eval_games")
}
# Of the free keys, these decide which responses finish first.
TIMING = tuple(f"rollout.{key}" for key in ("slots", "cache_share", "draft_tokens", "tensor"))
TIMING += ("mesh.data", "mesh.fsdp", "mesh.tensor")
_HOLDOUT_KEYS = ("data.holdout", "eval.every")

# For a run that cannot be resumed although nothing about it has changed.
TRAIN_ON = (
    "The workdir is as it was. To train on from its weights, run `opd export` on it, and start "
    "another --workdir with that export as student.model."
)
_FORK = "To go on from its checkpoint with the change, set fork_from to this workdir there."


@dataclasses.dataclass(frozen=True)
class RunRecord:
    settings: schema.Settings
    model_revisions: Mapping[str, str]
    prompts_digest: str
    # Some chat templates write the date. They get this one, so that a resume sees the same prompts.
    start_date: str
    # Both can come from the teacher. Kept here, they let `export` work without it.
    stop_ids: list[int]
    student_template: Any
    # What identifies a user's own objective.
    objective_fingerprint: Mapping[str, str] | None = None
    # By name, the fields in which tasks differ. Above, `stop_ids` has them all.
    tasks: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    # Empty until the run first logs to Weights & Biases.
    wandb_id: str = ""
    # Digests of what decides a graded reward, under the names that a message gives them.
    rewards: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Keys, as `overlap.as_text` writes them: of the problems that evaluations took out of training,
    # and of those among which the held-out prompts were chosen.
    left_out: str = ""
    heldout_among: str = ""
    # How many of a finite environment's first games training never draws.
    heldout_games: int = 0
    # The held-out prompts' keys, and the seed that chose them.
    heldout: str = ""
    holdout_seed: int = 0
    # What identifies a user's own optimiser.
    optimizer_fingerprint: Mapping[str, str] | None = None
    # A fork begins after this step, and adds so many to each prompt's place in the data.
    first_step: int = 0
    data_offset: int = 0

    @classmethod
    def of_tasks(cls, settings: schema.Settings, records: Mapping[str, "RunRecord"]) -> "RunRecord":
        own: tuple[str, ...] = ("model_revisions", "prompts_digest", "stop_ids", "rewards")
        own += ("left_out", "heldout_among", "heldout_games")
        own += ("heldout", "holdout_seed", "data_offset", "objective_fingerprint")
        return dataclasses.replace(
            next(iter(records.values())),
            settings=settings,
            stop_ids=list(dict.fromkeys(i for record in records.values() for i in record.stop_ids)),
            tasks={name: {key: getattr(r, key) for key in own} for name, r in records.items()},
        )

    def of_task(self, name: str) -> "RunRecord":
        settings = validation.by_task(self.settings)[name]
        return dataclasses.replace(self, settings=settings, tasks={}, **self.tasks.get(name, {}))


@dataclasses.dataclass(frozen=True)
class RunChange:
    """This is one way in which a command differs from the run that its workdir holds."""

    text: str
    # The overrides that take it back. Empty where no setting can.
    undo: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    advice: str = ""

    def placed(self, stage: str = "", task: str = "") -> "RunChange":
        text = f"in the stage {stage}, " * bool(stage) + _key(task, self.text)
        undo = {overrides.placed(key, stage, task): value for key, value in self.undo.items()}
        return RunChange(text, undo, self.advice)


def read(workdir: Path) -> RunRecord | None:
    """Returns the run that the workdir holds, or None if it holds no results."""
    path = workdir / "config.json"
    outputs, text = hosts.from_first(_look, workdir)
    if text is None:
        if outputs:
            raise UserError(f"{workdir} holds {outputs[0]} but no run's config.json. {ELSEWHERE}")
        return None
    try:
        saved = json.loads(text)
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{workdir} was written by a newer opd_jax. Upgrade to open it.")
        if "stages" in saved:
            if not saved["stages"]["begun"]:
                return None
            raise UserError(
                f"{workdir} holds a run in stages, and this is not one. {ELSEWHERE} "
                f"Each stage is a run of its own, in {workdir / 'stages'}."
            )
        saved = migrations.record(saved)
        saved["settings"] = validation.resolve(migrations.config(saved["config"]))
        record = RunRecord(
            **{f.name: saved[f.name] for f in dataclasses.fields(RunRecord) if f.name in saved}
        )
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not from opd_jax. {ELSEWHERE}") from error
    # A start that failed before it produced anything does not reserve the folder.
    return record if outputs else None


def _look(workdir: Path) -> tuple[list[str], str | None]:
    """Returns a run's outputs, and the text of config.json if there is one."""
    path = workdir / "config.json"
    with storage.explaining_access(workdir):
        outputs = _outputs(workdir)
        if not path.exists():
            return outputs, None
        try:
            return outputs, path.read_bytes().decode()
        except (UnicodeError, IsADirectoryError, PermissionError):
            return outputs, ""


def _outputs(workdir: Path) -> list[str]:
    """Names what training has written. The `eval` command's results do not reserve the folder."""
    names = [name for name in _OUTPUTS if has_content(workdir / name)]
    if "eval" in names and all(map(folders.is_standalone, workdir.glob("eval/*"))):
        own = ("eval", "metrics.jsonl") if folders.is_standalone(workdir / "eval/0") else ("eval",)
        return [name for name in names if name not in own]
    return names


def write(workdir: Path, record: RunRecord) -> None:
    fields = dict(vars(record))
    content = {
        "format_version": FORMAT_VERSION,
        "config": without_secrets(fields.pop("settings").as_plain_data()),
        "versions": _versions(),
    }
    text = json.dumps(content | fields, indent=2)
    keeping.write(workdir / "config.json", text + "\n")


def without_secrets(value: Any) -> Any:
    """Redacts the texts among some settings, and leaves their keys and numbers readable."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(without_secrets, value)]
    return redacted(value) if isinstance(value, str) else value


def require_hosts_agree(facts: Mapping[str, Any]) -> None:
    """Hosts that ran different programs would hang, or mix two runs' gradients."""
    first, *others = hosts.all_gather({key: repr(value) for key, value in facts.items()})
    for host, theirs in enumerate(others, 1):
        if key := next((key for key in (*first, *theirs) if first.get(key) != theirs.get(key)), ""):
            raise UserError(
                f"{key} is {first.get(key)} on host 0 and {theirs.get(key)} on host {host}. "
                "Run the same command on every host, with the same files and packages."
            )


def require_hosts_settings_agree(settings: schema.Settings) -> None:
    """Paths may differ by host. What they lead to is compared once it has been read."""
    paths = ("origin", *_INPUTS, "eval.sources")
    shared = {
        _key(name, key): value
        for name, task in validation.by_task(settings).items()
        for key, value in _flatten(task).items()
        if key not in paths
    }
    require_hosts_agree(shared | {"tasks": _task_weights(settings)} | _versions())


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def require_same_settings(workdir: Path, saved: schema.Settings, wanted: schema.Settings) -> None:
    require_unchanged(workdir, changed_settings(saved, wanted))


def changed_settings(
    saved: schema.Settings, wanted: schema.Settings, stage: str = ""
) -> list[RunChange]:
    """Lists the differences that would change what is learnt."""
    if (before := _task_weights(saved)) != (now := _task_weights(wanted)):
        text = f"the tasks and their weights were {before} and are now {now}"
        return [RunChange(text).placed(stage=stage)]
    return [
        change.placed(stage, name)
        for name, task in validation.by_task(wanted).items()
        for change in _changes_to_training(validation.by_task(saved)[name], task)
    ]


def warn_of_other_timing(saved: schema.Settings, wanted: schema.Settings) -> None:
    """Says if a resumed run's responses will finish in other steps than they would have."""
    for name, task in validation.by_task(wanted).items():
        keys = changed_keys(validation.by_task(saved)[name], task)
        if task.rollout.max_age and (changes := [keys[key].text for key in TIMING if key in keys]):
            _log.warning(
                "With rollout.max_age, responses will now finish in other steps, so the run goes "
                "on soundly but not as it would have: %s.",
                _key(name, ", ".join(changes)),
            )


def _task_weights(settings: schema.Settings) -> dict[str, float]:
    return {name: own["weight"] for name, own in sorted(settings.tasks.items())}


def _key(task: str, key: str) -> str:
    return f"in the task {task}, {key}" if task else key


def changed_keys(saved: schema.Settings, wanted: schema.Settings) -> dict[str, RunChange]:
    """Returns every key that differs, whether or not that matters. A stored secret is redacted."""
    before, now = _flatten(saved), _flatten(wanted)
    return {
        key: RunChange(
            f"{key} was {before[key]!r} and is now {now[key]!r}",
            # Of a user's own function, only the name is stored.
            {} if str(before[key]).startswith(schema.CUSTOM) else {key: before[key]},
        )
        for key in now
        if before[key] != now[key] and repr(before[key]) != redacted(repr(now[key]))
    }


def _changes_to_training(saved: schema.Settings, wanted: schema.Settings) -> list[RunChange]:
    keys, before, now = changed_keys(saved, wanted), _flatten(saved), _flatten(wanted)
    changes = [keys[key] for key in keys if not {key, key.partition(".")[0]} & _FREE]
    if saved.holdout != wanted.holdout:
        text = f"data.holdout in effect was {saved.holdout} and is now {wanted.holdout}"
        changes.append(RunChange(text, {k: before[k] for k in keys if k in _HOLDOUT_KEYS}))
    if changes:
        # A file may have moved, but another hub name or built-in source would be refused next.
        changes += [keys[k] for k in keys if k in _INPUTS and not _is_path(now[k])]
    return changes


def _is_path(name: str) -> bool:
    return storage.is_folder(name) or locations.exists(name.partition(",")[0])


def require_same_run(workdir: Path, saved: RunRecord, wanted: RunRecord) -> None:
    require_same_settings(workdir, saved.settings, wanted.settings)
    changes = [
        change.placed(task=name)
        for name in validation.by_task(wanted.settings)
        for change in _changed_inputs(saved.of_task(name), wanted.of_task(name))
    ]
    require_unchanged(workdir, changes)


def _changed_inputs(saved: RunRecord, wanted: RunRecord) -> Iterator[RunChange]:
    for role in {**wanted.model_revisions, **saved.model_revisions}:
        before, now = (
            run.model_revisions.get(role, run.model_revisions["student"]) for run in (saved, wanted)
        )
        if migrations.revision(before, _model(wanted, role)) != now:
            yield RunChange(f"{role}.model differs from what it read from {_model(saved, role)}")
    if saved.stop_ids != wanted.stop_ids:
        yield RunChange(f"the stop tokens were {saved.stop_ids} and are now {wanted.stop_ids}")
    if saved.prompts_digest != wanted.prompts_digest:
        if played := saved.settings.environment.name:
            yield RunChange(
                f"the environment differs from {played} as it was, in its code or its games"
            )
        else:
            text = f"the prompts differ from those it read from {saved.settings.data.source}"
            yield RunChange(text, advice=f"{migrations.ROWS_READ_WHOLE} {TRAIN_ON}")
    migrations.require_same_grading(saved.rewards, wanted.rewards, TRAIN_ON)
    for what, before in migrations.rewards(saved.rewards, wanted.settings.eval.grader).items():
        if before != wanted.rewards.get(what):
            yield RunChange(f"the rewards would change with {what}", advice=_FORK)
    functions = {
        "objective": (saved.objective_fingerprint, wanted.objective_fingerprint),
        "optimiser": (saved.optimizer_fingerprint, wanted.optimizer_fingerprint),
    }
    for what, fingerprints in functions.items():
        if is_edited(what, *fingerprints):
            text = f"the {what}'s function, or something that it uses, has been edited"
            yield RunChange(text, advice=_FORK)


def _model(run: RunRecord, role: str) -> str:
    """Where a run names no teacher or reference, the student stands in."""
    return getattr(run.settings, role).model or run.settings.student.model


def is_edited(what: str, saved: Mapping[str, str] | None, now: Mapping[str, str] | None) -> bool:
    """Compares two fingerprints of a user's function."""
    if not saved or not now:
        return saved != now
    if saved["program"] == now["program"]:
        return False
    if saved["jax_version"] == now["jax_version"] or saved["source"] != now["source"]:
        return True
    _log.warning(
        "The run began with JAX %s, which traces the %s differently. %s",
        saved["jax_version"],
        what,
        "Its text is unchanged, but an edit to something that it calls cannot be ruled out."
        if now["source"]
        else "Its text cannot be read either, so make sure that it has not been edited.",
    )
    return False


def require_unchanged(workdir: Path, changes: Sequence[RunChange]) -> None:
    if not changes:
        return
    lead = f"{workdir} holds another run: {'; '.join(change.text for change in changes)}."
    if not (flags := resuming_flags(changes)):
        advice = dict.fromkeys(change.advice for change in changes if change.advice)
        raise UserError(" ".join([lead, "Undo the change to resume it.", ELSEWHERE, *advice]))
    raise UserError(f"{lead} {ELSEWHERE} {flags}")


def resuming_flags(changes: Sequence[RunChange]) -> str:
    """Returns a sentence with the flags that take all the changes back, if there are such."""
    if not changes or not all(change.undo for change in changes):
        return ""
    flags = overrides.as_flags({k: v for change in changes for k, v in change.undo.items()})
    return f"To resume it, add: {flags}"


def _flatten(settings: schema.Settings) -> dict[str, Any]:
    return dict(files.dotted_items(settings.as_plain_data()))

"""This finds the stages that are left to run, and makes every check that needs no weights."""

import datetime
import itertools
import logging
import tempfile
from collections.abc import Collection
from pathlib import Path

from opd_jax import hosts, storage
from opd_jax.config import schema, validation
from opd_jax.config.stages import Stage, Stages, about_stage, first_hand, last_trained
from opd_jax.data import loading
from opd_jax.data.response_rows import ResponseRows
from opd_jax.errors import UserError
from opd_jax.models import pair
from opd_jax.setup.task_set import TaskSet
from opd_jax.workdir import record
from opd_jax.workdir.ledger import Ledger
from opd_jax.workdir.paths import ELSEWHERE, has_content

_log = logging.getLogger(__name__)

_READ_IN_WRITING = ("seed", "teacher.", "precision.", "data.", "rollout.", "write.", "eval.grade")
_FREE_IN_WRITING = {"teacher.model", "teacher.ema_decay", "data.source", "data.holdout"}
_FREE_IN_WRITING |= {"rollout.prompts", "rollout.slots", "rollout.tensor", "rollout.cache_share"}
_FREE_IN_WRITING |= {"data.holdout_seed", "precision.int8_teacher", "precision.int8_cache"}
# More than any stage would hold out.
_STAND_IN_ROWS = 10_000


def left_to_run(stages: Stages, ledger: Ledger) -> list[Stage]:
    """Raises if one of them could not start, or if a stage is no longer the one that began."""
    needed, due = {last_trained(stages).name}, list[str]()
    for name, stage in reversed(list(stages.items())):
        with about_stage(name):
            record.require_hosts_settings_agree(_as_written(stage))
            goes_on = name in ledger.begun and _goes_on(stage, ledger)
        is_missing = name in needed and not ledger.output(stage)
        if name not in ledger.finished or goes_on or is_missing:
            due.insert(0, name)
            needed |= set(stage.references().values())
    # All stages at once, so that the refusal has every flag with which the run resumes.
    changes = [
        change
        for name, stage in stages.items()
        if name in ledger.begun and stage.command == "train"
        for change in record.changed_settings(
            _as_written(ledger.begun[name]), _as_written(stage), name
        )
    ]
    record.require_unchanged(ledger.workdir, changes)
    for name, stage in stages.items():
        # The first to run checks itself as it starts, which is soon enough.
        is_waiting = name in due and (name != due[0] or name in ledger.finished)
        if is_waiting or (name in ledger.begun and _has_moved(ledger.begun[name], stage)):
            _log.info("Checking the stage %s.", name)
            with about_stage(name):
                _set_up(stage, stages, ledger, due)
    return [stages[name] for name in due]


def require_not_taken(name: str, ledger: Ledger, change: str, flags: str = "") -> None:
    if takers := ledger.takers(name):
        raise UserError(
            f"{change}, but the stage {takers[0]} has begun on what this one made. Undo the "
            f"change to resume. To train on from that output, add a stage. {ELSEWHERE}"
            + f" {flags}".rstrip()
        )


def _as_written(stage: Stage) -> schema.Settings:
    return validation.resolve(stage.values, needs_teacher=stage.command == "train")


def _goes_on(stage: Stage, ledger: Ledger) -> bool:
    """Returns whether a stage that has begun now asks for another output, as after more steps."""
    before, folder = ledger.begun[stage.name], ledger.folder(stage.name)
    if before.command != stage.command:
        raise _changed(f"command was {before.command} and is now {stage.command}")
    for key in sorted(before.references() | stage.references()):
        if (was := before.paths().get(key)) != (now := stage.paths().get(key)):
            raise _changed(f"{key} was {was} and is now {now}")
    saved, wanted = _as_written(before), _as_written(stage)
    if stage.command == "write":
        if changes := _changes_to_writing(saved, wanted):
            flags = record.resuming_flags([change.placed(stage.name) for change in changes])
            require_not_taken(stage.name, ledger, "; ".join(c.text for c in changes), flags)
        # `write` compares the rest by content, and is quick if nothing differs.
        return bool(changes) or _has_moved(before, stage)
    if saved.steps != wanted.steps:
        change = f"steps was {saved.steps} and is now {wanted.steps}"
    elif saved.export != wanted.export:
        change = f"export.dtype was {saved.export.dtype} and is now {wanted.export.dtype}"
    else:
        return False
    require_not_taken(stage.name, ledger, change)
    if stage.name in ledger.finished:
        if wanted.steps < saved.steps:
            raise _changed(change)
        if not hosts.from_first(has_content, folder / "checkpoints"):
            raise UserError(
                f"{change}, but {folder} has no checkpoint to continue from. Put its checkpoints "
                "folder back, or undo the change."
            )
    return True


def _changes_to_writing(saved: schema.Settings, wanted: schema.Settings) -> list[record.RunChange]:
    return [
        change
        for key, change in record.changed_keys(saved, wanted).items()
        if key.startswith(_READ_IN_WRITING) and key not in _FREE_IN_WRITING
    ]


def _changed(change: str) -> UserError:
    return UserError(f"It has already run, and {change}. Undo the change to resume. {ELSEWHERE}")


def _has_moved(before: Stage, now: Stage) -> bool:
    """Models and data are compared by content, and that is worth it only under a new name."""
    was, is_now = (
        (stage.paths(), _as_written(stage).as_plain_data()["environment"]["name"])
        for stage in (before, now)
    )
    return any(hosts.all_gather(was != is_now))


def _set_up(stage: Stage, stages: Stages, ledger: Ledger, due: Collection[str]) -> None:
    found = {
        name: None if name in due else ledger.output(stages[name])
        for name in stage.references().values()
    }
    with tempfile.TemporaryDirectory(prefix="opd_jax-stage-") as scratch:
        values = stage.config(lambda name: found[name] or _stand_in(name, stages, Path(scratch)))
        settings = validation.resolve(values, needs_teacher=stage.command == "train")
        if stage.command == "write":
            return _set_up_writing(settings)
        folder = ledger.folder(stage.name)
        saved = record.read(folder) if all(found.values()) else None
        this_run = TaskSet(settings, saved).record()
    if saved:
        record.require_same_run(folder, saved, this_run)


def _set_up_writing(settings: schema.Settings) -> None:
    loading.load(settings.data)
    teacher = pair.open_member("teacher", settings.teacher, None, datetime.date.today())
    pair.check_tokenizer(teacher)
    teacher.source.revision()  # A folder must have its weights.


def _stand_in(name: str, stages: Stages, scratch: Path) -> str | Path:
    """Returns the model that an output yet to be made descends from, or a file of its form."""
    stage = stages[name]
    if stage.command == "train":
        return first_hand(stages, name)
    if earlier := stage.references().get("data.source"):
        return _stand_in(earlier, stages, scratch)
    data = _as_written(stage).data
    row, path = ResponseRows(data), scratch / f"{name}.jsonl"
    problems = itertools.islice(loading.load(data), _STAND_IN_ROWS)
    path.write_text(storage.json_lines(row(problem, "A response.") for problem in problems))
    return path

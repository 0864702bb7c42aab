"""A workdir belongs to one run. Its config.json says which, and nothing else may write there."""

import contextlib
import dataclasses
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from opd_jax.config import files, schema, validation
from opd_jax.errors import UserError

FORMAT_VERSION = 1

_OUTPUTS = ("metrics.jsonl", "checkpoints", "rollouts", "eval", "export")
_PACKAGES = ("opd_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")
# These leave what is learnt unchanged, up to rounding. The data is compared by its digest.
_MAY_CHANGE = (
    "steps",
    "origin",
    "data.source",
    "data.holdout",
    "rollout.slots",
    "train.microbatch_tokens",
    "train.remat",
    "mesh.",
    "checkpoint.",
    "eval.",
    "log.",
    "export.",
)
_ELSEWHERE = "Pass another --workdir to start a new run."


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What config.json holds."""

    settings: schema.Settings
    revisions: Mapping[str, str]
    prompts_digest: str


def locate(workdir: str | Path | None, origin: str) -> Path:
    if workdir is None:
        path, preset = files.split(origin or "run")
        return Path("runs") / "-".join(filter(None, (Path(path).stem, preset)))
    if not str(workdir) or "://" in str(workdir):
        raise UserError(f"The workdir {str(workdir)!r} is not a local path. Give a local folder.")
    return Path(workdir).expanduser()


def read_record(workdir: Path) -> RunRecord | None:
    """The run that the workdir holds, or None if it holds no results."""
    path = workdir / "config.json"
    outputs = [name for name in _OUTPUTS if _has_content(workdir / name)]
    if not path.exists():
        if outputs:
            raise UserError(f"{workdir} holds {outputs[0]} but no run's config.json. {_ELSEWHERE}")
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{workdir} was written by a newer opd_jax. Upgrade to open it.")
        settings = validation.resolve(saved["config"])
        record = RunRecord(settings, saved["model_revisions"], saved["prompts_digest"])
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, OSError) as error:
        raise UserError(f"{path} is damaged, or is not from opd_jax. {_ELSEWHERE}") from error
    # A start that failed before it produced anything does not reserve the folder.
    return record if outputs else None


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def require_same_settings(workdir: Path, saved: schema.Settings, wanted: schema.Settings) -> None:
    before, now = _flatten(saved), _flatten(wanted)
    before["data.holdout in effect"], now["data.holdout in effect"] = saved.holdout, wanted.holdout
    changes = [
        f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in now
        if before[key] != now[key] and not {key, key.partition(".")[0] + "."} & set(_MAY_CHANGE)
    ]
    if changes:
        raise _another_run(workdir, changes)


def require_same_inputs(workdir: Path, saved: RunRecord, wanted: RunRecord) -> None:
    changes = [
        f"the files of {role}.model have changed"
        for role, revision in wanted.revisions.items()
        if saved.revisions[role] != revision
    ]
    if saved.prompts_digest != wanted.prompts_digest:
        changes.append(f"the prompts differ from those it read from {saved.settings.data.source}")
    if changes:
        raise _another_run(workdir, changes)


def _another_run(workdir: Path, changes: list[str]) -> UserError:
    return UserError(
        f"{workdir} holds another run: {'; '.join(changes)}. Undo the change to resume it. {_ELSEWHERE}"
    )


def _flatten(settings: schema.Settings) -> dict[str, Any]:
    return dict(files.dotted_items(dataclasses.asdict(settings)))


def write_record(workdir: Path, record: RunRecord) -> None:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    content = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(record.settings),
        "versions": versions,
        "model_revisions": record.revisions,
        "prompts_digest": record.prompts_digest,
    }
    write_whole(workdir / "config.json", json.dumps(content, indent=2) + "\n")


def write_whole(path: Path, text: str) -> None:
    """Leaves the old file or the new one, never a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, so a crash never blocks a restart."""
    lock = filelock.FileLock(workdir / ".lock", timeout=0)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"A run is still working in {workdir}. Stop it first. {_ELSEWHERE}"
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot use {workdir} as a workdir: {error.strerror}. Give a folder that you can write to."
        ) from error
    try:
        yield
    finally:
        lock.release()

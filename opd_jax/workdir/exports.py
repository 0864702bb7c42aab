"""Writes a run's student to its `export/` folder."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from opd_jax import hosts, keeping, sharding, storage
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import (
    adapter_export,
    export_files,
    exporting,
    importing,
    lora,
    magnitudes,
    source,
    weights,
)
from opd_jax.models.decoder import Decoder
from opd_jax.models.pair import Member, open_member
from opd_jax.setup.session import session
from opd_jax.text import tokenizer
from opd_jax.workdir import migrations, record
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir.best import BestCheckpoint
from opd_jax.workdir.checkpoint_folder import read_checksums
from opd_jax.workdir.checkpoints import Checkpoints

_log = logging.getLogger(__name__)

ADAPTER, STUDENT_FILES = "export_adapter", "student_files"
# Left beside a new export, these could be loaded in its place.
_WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


@hosts.first_only
def keep_student_files(student: Member, workdir: Path) -> None:
    """Copies the configs and the tokenizer, with which a checkpoint exports without its base."""
    own, folder = student.source, workdir / STUDENT_FILES
    names = set(own.small_files()) - {source.WEIGHTS_INDEX}
    contents = {folder / name: (own.folder / name).read_bytes() for name in names}
    config = own.read_json(export_files.CONFIG)
    if (stored := export_files.with_head(config, student.architecture.tied_head)) != config:
        contents[folder / export_files.CONFIG] = json.dumps(stored, indent=2).encode()
    # A start that failed may have left another model's.
    for inner in (folder, folder / tokenizer.NAMED_TEMPLATES):
        for path in {inner / name for name in keeping.listing(inner)["files"]} - contents.keys():
            keeping.remove(path)
    # Last, since it marks the folder as whole.
    for path in sorted(contents, key=lambda path: path.name == export_files.CONFIG):
        keeping.write(path, contents[path])


def _files_as_trained(student: Member, workdir: Path) -> source.ModelSource:
    """Returns the run's copy where it has one, since the model's folder may have changed."""
    kept = workdir / STUDENT_FILES
    has_copy = hosts.from_first((kept / export_files.CONFIG).exists)
    return source.ModelSource(student.source.name, kept, None) if has_copy else student.source


def write_student(
    model: Decoder,
    student: Member,
    run: record.RunRecord,
    folder: Path,
    *,
    step: int,
    dtype: str | None = None,
) -> Path:
    """An earlier export is set aside, unless it was made of the same weights."""
    sizes = magnitudes.by_name(lora.trainable(model))
    if broken := [name for name, size in sizes.items() if size > magnitudes.LARGEST_SOUND]:
        raise UserError(
            f"The student of step {step} has diverged: {broken[0]} holds {sizes[broken[0]]:.3g}. "
            "It is not exported. Move its checkpoint away to use the one before, or train again "
            "with a lower optimizer.learning_rate."
        )
    files = _files_as_trained(student, folder.parent)
    sums = hosts.interruptible(read_checksums, jax.tree.leaves(lora.trainable(model)))
    made_of = {"step": step, "weights": hashlib.sha256(str(sums).encode()).hexdigest()}
    # First, since `export/` is what marks a run as finished.
    if run.settings.lora.rank:
        adapter = folder.with_name(ADAPTER.replace("export", folder.name))
        with _replacing(adapter, adapter_export.CONFIG, made_of) as draft:
            adapter_export.export(model, draft, settings=run.settings.lora, source=student.source)
            if not hosts.index():
                export_files.write_tokenizer(draft, files, run.student_template)
        _log.info("The adapter is in %s", adapter)
    with _replacing(folder, "config.json", made_of) as draft:
        exporting.export(
            model,
            draft,
            source=files,
            template=run.student_template,
            stop_ids=run.stop_ids,
            dtype=dtype or run.settings.export.dtype,
        )
    _log.info("The student is in %s", folder)
    return folder


@contextlib.contextmanager
def _replacing(folder: Path, mark: str, made_of: dict[str, Any]) -> Iterator[Path]:
    """Gives an empty folder, whose files go to `folder` once they are all there."""
    draft = storage.draft_of(folder)
    storage.remove(draft)
    try:
        yield draft
        if not hosts.index():
            keeping.save_listing(draft, {"files": {}} | made_of)
            is_remade = keeping.listing(folder).get("weights") == made_of["weights"]
            loses = "" if is_remade else "it may hold other weights"
            keeping.install(draft, folder, mark=mark, loses=loses, rivals=weight_files(folder))
    finally:
        storage.remove(draft)  # It may be what filled the disk.


def weight_files(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*") if _WEIGHT_FILES.fullmatch(path.name)]


def write_best(
    best: BestCheckpoint | None,
    student: Member,
    run: record.RunRecord,
    workdir: Path,
    mesh: Mesh,
    dtype: str | None = None,
) -> Path | None:
    if best is None or best.step is None:
        return None
    with _student(student, run, mesh, best.restore) as model:
        folder = workdir / "export_best"
        return write_student(model, student, run, folder, step=best.step, dtype=dtype)


@contextlib.contextmanager
def _student(
    member: Member,
    run: record.RunRecord,
    mesh: Mesh,
    restore: Callable[[lora.Trainable], lora.Trainable],
) -> Iterator[Decoder]:
    """The trained weights from `restore`, and with adapters their base from the model's files."""
    model = weights.abstract(member.architecture, mesh)
    if run.settings.lora.rank:
        model = importing.load(member.source, member.architecture, mesh, frozen=True)
    model = lora.attach(model, run.settings.lora, mesh)
    model = lora.with_trainable(model, restore(lora.trainable(model)))
    try:
        yield model
    finally:
        weights.free(model)


def export_checkpoint(workdir: str | Path, dtype: str | None = None) -> Path:
    """Exports the latest checkpoint, and the best if one is kept, by the workdir's own settings."""
    workdir = workdirs.locate(workdir, origin="")
    nothing = UserError(f"{workdir} holds no checkpoint. Give the --workdir of a run that has one.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(session(workdir))
        if (run := record.read(workdir)) is None:
            raise nothing
        stack.enter_context(workdirs.locked(workdir))
        checkpoints = Checkpoints(workdir, run.settings.checkpoint)
        if not checkpoints.latest_step:
            raise nothing
        student = _open_student(run, workdir)
        mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
        if run.settings.checkpoint.best:
            write_best(BestCheckpoint(workdir), student, run, workdir, mesh, dtype)
        folder, step = workdir / "export", 0

        def restore(shapes: lora.Trainable) -> lora.Trainable:
            nonlocal step
            step, restored = checkpoints.restore_latest({"student": shapes})
            return restored["student"]

        with _student(student, run, mesh, restore) as model:
            if step < checkpoints.latest_step and hosts.from_first(_may_be_later, folder, step):
                raise UserError(
                    f"Step {step} is the latest that can be read, and {folder} is left as it is, "
                    f"since it may hold a later one. To export step {step}, move that folder away."
                )
            _log.info("Exporting step %d.", step)
            return write_student(model, student, run, folder, step=step, dtype=dtype)


def _may_be_later(folder: Path, step: int) -> bool:
    exported = keeping.listing(folder).get("step")
    return (folder / "config.json").exists() and (exported is None or exported > step)


def _open_student(run: record.RunRecord, workdir: Path) -> Member:
    """Opens the run's own copy of the student's files, unless it needs the base's weights too."""
    own, revision = run.settings.student, run.model_revisions["student"]
    date = datetime.date.fromisoformat(run.start_date)

    def opened(model: str | Path) -> Member:
        return open_member("student", dataclasses.replace(own, model=str(model)), revision, date)

    def has_files(name: str) -> bool:
        return not run.settings.lora.rank and hosts.from_first(
            (workdir / name / "config.json").exists
        )

    if has_files(STUDENT_FILES):
        return opened(workdir / STUDENT_FILES)
    # A part of a local path may have passed for a secret. No other name gets one back.
    path = re.sub(r"<(\w+)>", lambda name: os.environ.get(name[1], name[0]).strip(), own.model)
    try:
        student = opened(path if Path(path).is_dir() else own.model)
        if student.source.revision() != migrations.revision(revision, student.source.name):
            raise UserError(
                f"The run was trained from {own.model} as it was, and that has changed since. "
                "Put the earlier model back."
            )
    except UserError:
        if not has_files("export"):
            raise
        return opened(workdir / "export")
    return student

"""The `export` command writes a run's latest checkpoint as a model."""

import contextlib
import dataclasses
import datetime
import logging
import os
import re
from pathlib import Path

import jax

from opd_jax import hosts, keeping, sharding
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import lora
from opd_jax.models.pair import Member, open_member
from opd_jax.setup.devices import session
from opd_jax.workdir import exports, lock, migrations, record
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir.checkpoints import BestCheckpoint, Checkpoints

_log = logging.getLogger(__name__)


def export_checkpoint(workdir: str | Path, dtype: str | None = None) -> Path:
    """Exports the latest checkpoint, and the best if one is kept, by the workdir's own settings."""
    workdir = workdirs.locate(workdir, origin="")
    nothing = UserError(f"{workdir} holds no checkpoint. Give the --workdir of a run that has one.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(session(workdir))
        if (run := record.read(workdir)) is None:
            raise nothing
        stack.enter_context(lock.held(workdir))
        checkpoints = Checkpoints(workdir, run.settings.checkpoint)
        if not checkpoints.latest_step:
            raise nothing
        student = _open_student(run, workdir)
        mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
        if run.settings.checkpoint.best:
            exports.write_best(BestCheckpoint(workdir), student, run, workdir, mesh, dtype)
        folder, step = workdir / "export", 0

        def restore(shapes: lora.Trainable) -> lora.Trainable:
            nonlocal step
            step, restored = checkpoints.restore_latest({"student": shapes})
            return restored["student"]

        with exports.restored_student(student, run, mesh, restore) as model:
            if step < checkpoints.latest_step and hosts.from_first(_may_be_later, folder, step):
                raise UserError(
                    f"Step {step} is the latest that can be read, and {folder} is left as it is, "
                    f"since it may hold a later one. To export step {step}, move that folder away."
                )
            _log.info("Exporting step %d.", step)
            return exports.write_student(model, student, run, folder, step=step, dtype=dtype)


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

    if has_files(exports.STUDENT_FILES):
        return opened(workdir / exports.STUDENT_FILES)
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

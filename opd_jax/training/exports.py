"""Writes a run's student to its `export/` folder."""

import contextlib
import datetime
import logging
from pathlib import Path

import jax
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import exporting, weights
from opd_jax.models.decoder import Decoder
from opd_jax.training import record
from opd_jax.training import workdir as workdirs
from opd_jax.training.best import BestCheckpoint
from opd_jax.training.checkpoints import Checkpoints
from opd_jax.training.pair import Member, open_member
from opd_jax.training.session import session

_log = logging.getLogger(__name__)


def write_student(
    model: Decoder,
    student: Member,
    run: record.RunRecord,
    workdir: Path,
    dtype: str | None = None,
    name: str = "export",
) -> Path:
    folder = workdir / name
    exporting.export(
        model,
        folder,
        source=student.source,
        tokenizer=student.chat.tokenizer,
        stop_ids=run.stop_ids,
        dtype=dtype or run.settings.export.dtype,
    )
    _log.info("The student is in %s", folder)
    return folder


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
    model = best.restore(weights.abstract(student.architecture, mesh))
    return write_student(model, student, run, workdir, dtype, name="export_best")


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
        date = datetime.date.fromisoformat(run.start_date)
        student = open_member("student", run.settings.student, run.model_revisions["student"], date)
        student.chat.tokenizer.chat_template = run.student_template
        mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
        if run.settings.checkpoint.best:
            write_best(BestCheckpoint(workdir), student, run, workdir, mesh, dtype)
        shapes = {"student": weights.abstract(student.architecture, mesh)}
        step, restored = checkpoints.restore_latest(shapes)
        _log.info("Exporting step %d.", step)
        return write_student(restored["student"], student, run, workdir, dtype)

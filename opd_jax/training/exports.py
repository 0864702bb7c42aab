"""Writes a run's student to its `export/` folder."""

import contextlib
import datetime
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import adapter_export, exporting, importing, lora, weights
from opd_jax.models.decoder import Decoder
from opd_jax.training import migrations, record
from opd_jax.training import workdir as workdirs
from opd_jax.training.best import BestCheckpoint
from opd_jax.training.checkpoints import Checkpoints
from opd_jax.training.pair import Member, open_member
from opd_jax.training.session import session

_log = logging.getLogger(__name__)

ADAPTER = "export_adapter"


def write_student(
    model: Decoder,
    student: Member,
    run: record.RunRecord,
    workdir: Path,
    dtype: str | None = None,
    name: str = "export",
) -> Path:
    folder = workdir / name
    # First, since `export/` is what marks a run as finished.
    if run.settings.lora.rank:
        adapter = workdir / ADAPTER.replace("export", name)
        adapter_export.export(
            model,
            adapter,
            settings=run.settings.lora,
            source=student.source,
            tokenizer=student.chat.tokenizer,
        )
        _log.info("The adapter is in %s", adapter)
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
    with _student(student, run, mesh, best.restore) as model:
        return write_student(model, student, run, workdir, dtype, name="export_best")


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
        trained_on = migrations.revision(run.model_revisions["student"], member.source.name)
        if member.source.revision() != trained_on:
            raise UserError(
                f"The run's adapters belong to {member.source.name} as it was, and its weights "
                "have changed since. Put the earlier ones back."
            )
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
        date = datetime.date.fromisoformat(run.start_date)
        student = open_member("student", run.settings.student, run.model_revisions["student"], date)
        student.chat.tokenizer.chat_template = run.student_template
        mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
        if run.settings.checkpoint.best:
            write_best(BestCheckpoint(workdir), student, run, workdir, mesh, dtype)

        def restore(shapes: lora.Trainable) -> lora.Trainable:
            step, restored = checkpoints.restore_latest({"student": shapes})
            _log.info("Exporting step %d.", step)
            return restored["student"]

        with _student(student, run, mesh, restore) as model:
            return write_student(model, student, run, workdir, dtype)

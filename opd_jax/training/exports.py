"""Writes a run's student to its `export/` folder."""

import contextlib
import logging
from pathlib import Path

import jax

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import exporting, weights
from opd_jax.models.decoder import Decoder
from opd_jax.training import console
from opd_jax.training import workdir as workdirs
from opd_jax.training.checkpoints import Checkpoints
from opd_jax.training.pair import Pair, open_pair

_log = logging.getLogger(__name__)


def write_student(student: Decoder, pair: Pair, workdir: Path, dtype: str) -> Path:
    folder = workdir / "export"
    exporting.export(
        student,
        folder,
        source=pair.student.source,
        tokenizer=pair.student.chat.tokenizer,
        stop_ids=pair.stop_ids,
        dtype=dtype,
    )
    _log.info("The student is in %s", folder)
    return folder


def export_checkpoint(workdir: Path, dtype: str | None = None) -> Path:
    """Exports the latest checkpoint, by the settings that the workdir itself records."""
    nothing = UserError(f"{workdir} holds no checkpoint. Give the --workdir of a run that has one.")
    record = workdirs.read_record(workdir)
    if record is None:
        raise nothing
    settings = record.settings
    with (
        console.messages(),
        workdirs.locked(workdir),
        contextlib.closing(Checkpoints(workdir, settings.checkpoint)) as checkpoints,
    ):
        if not checkpoints.latest_step:
            raise nothing
        pair = open_pair(settings, record.revisions)
        mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
        shapes = {"student": weights.abstract(pair.student.architecture, mesh)}
        _log.info("Exporting step %d.", checkpoints.latest_step)
        student = checkpoints.restore(checkpoints.latest_step, shapes)["student"]
        return write_student(student, pair, workdir, dtype or settings.export.dtype)

"""What a run needs for Weights & Biases, without importing it unless it is asked for."""

import dataclasses
import os
import re
import uuid
from pathlib import Path
from typing import Any

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.errors import UserError, first_line
from opd_jax.workdir.record import RunRecord


@hosts.first_only
def require_ready(settings: schema.Log) -> None:
    if not settings.wandb_project:
        if settings.wandb_entity:
            raise UserError("log.wandb_entity is set, but not log.wandb_project. Name the project.")
        return
    if not re.fullmatch(r"[^/\\#?%:]{1,128}", settings.wandb_project):
        raise UserError(
            f"log.wandb_project is {settings.wandb_project!r}, but W&B allows 128 characters and "
            "none of / \\ # ? % :. A team's name goes into log.wandb_entity."
        )
    try:
        import wandb  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"log.wandb_project is set, but wandb cannot be imported: {first_line(error)}. "
            "Install it with: pip install 'opd_jax[wandb]'"
        ) from error
    from opd_jax.tracking import wandb_writer

    hosts.interruptible(wandb_writer.require_login)


def with_run_id(record: RunRecord, saved: RunRecord | None) -> RunRecord:
    """A workdir keeps its W&B run, also through starts that have W&B off."""
    run_id = saved.wandb_id if saved else ""
    if record.settings.log.wandb_project and not run_id:
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:16]
    return dataclasses.replace(record, wandb_id=run_id)


def writers(workdir: Path, record: RunRecord) -> list[Any]:
    """W&B's, if the run has it."""
    if not record.settings.log.wandb_project:
        return []
    from opd_jax.tracking.wandb_writer import WandbWriter

    writer = WandbWriter(workdir, record.settings.log, record.wandb_id)
    writer.write_hparams(record.settings.as_plain_data())
    return [writer]

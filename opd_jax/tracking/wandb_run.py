"""This logs a run to Weights & Biases, whose package is imported only if it is asked for."""

import contextlib
import dataclasses
import html
import json
import logging
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opd_jax import hosts, storage
from opd_jax.config import schema
from opd_jax.errors import UserError, first_line, redacted
from opd_jax.workdir.record import RunRecord

_log = logging.getLogger(__name__)

# By default W&B waits for ever for a server that is down.
_FINISH_SECONDS = 60.0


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
    hosts.interruptible(_require_login)


def with_run_id(record: RunRecord, saved: RunRecord | None) -> RunRecord:
    """A workdir keeps its W&B run, also through starts that have W&B off."""
    run_id = saved.wandb_id if saved else ""
    if record.settings.log.wandb_project and not run_id:
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:16]
    return dataclasses.replace(record, wandb_id=run_id)


def writers(workdir: Path, record: RunRecord) -> list["WandbWriter"]:
    """Returns W&B's writer, if the run has it."""
    if not record.settings.log.wandb_project:
        return []
    writer = WandbWriter(workdir, record.settings.log, record.wandb_id)
    writer.write_hparams(record.settings.as_plain_data())
    return [writer]


def _require_login() -> None:
    """Checks only for credentials, since an outage can change whether the server takes them."""
    import wandb

    fix = "Set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline."
    try:
        has_login = not _is_online() or wandb.login(prompt=False, verify=False)
    except (wandb.errors.AuthenticationError, wandb.errors.UsageError) as error:
        raise UserError(f"Cannot log in to W&B: {first_line(error)}. {fix}") from error
    except ValueError as error:
        raise UserError(f"W&B refuses its settings: {first_line(error)}. Check WANDB_*.") from error
    except Exception:
        return  # The writer will meet it again, and say so.
    if not has_login:
        raise UserError(f"log.wandb_project is set, but this machine has no W&B login. {fix}")


def _is_online() -> bool:
    import wandb

    return wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")


class WandbWriter:
    """This has the methods of a CLU writer that a run uses. No failure of W&B's gets past it.

    W&B drops a row whose own step is not past the last. So the training step is a metric, `step`,
    which the charts take as their axis: then it can come twice, and go back after a resume.
    """

    def __init__(self, workdir: Path, settings: schema.Log, run_id: str) -> None:
        self._run: Any = None
        self._has_warned = False
        folder = None if os.environ.get("WANDB_DIR") else storage.on_disk(workdir)
        options: dict[str, Any] = {
            "project": settings.wandb_project,
            "entity": settings.wandb_entity or None,
            "id": run_id,
            "name": os.environ.get("WANDB_NAME") or workdir.name,
            "dir": folder and str(folder),
            # A notebook may have a run of its own going.
            "reinit": "create_new",
        }
        with self._surviving():
            self._run = hosts.interruptible(_start, options)
            self._run.define_metric("step")
            self._run.define_metric("*", step_metric="step")

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                _log.warning(
                    "W&B failed: %s. Training goes on, and metrics.jsonl has every step.",
                    first_line(error),
                )
            self._has_warned = True

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        with self._surviving():
            self._run.log({**scalars, "step": step})

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        with self._surviving():
            import wandb

            pages = {
                name: f'<pre style="white-space: pre-wrap">{html.escape(redacted(text))}</pre>'
                for name, text in texts.items()
            }
            self.write_scalars(
                step,
                {name: wandb.Html(page, data_is_not_path=True) for name, page in pages.items()},
            )

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        with self._surviving():
            import wandb

            histograms = {
                name: wandb.Histogram(values, num_bins=(num_buckets or {}).get(name, 30))
                for name, values in arrays.items()
            }
            self.write_scalars(step, histograms)

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        with self._surviving():
            config = json.loads(redacted(json.dumps(hparams)))
            self._run.config.update(config, allow_val_change=True)

    def flush(self) -> None:
        """W&B's own process saves and uploads what it is given."""

    def close(self) -> None:
        with self._surviving():
            self._run.finish(exit_code=int(hosts.is_failing()))


def _start(options: Mapping[str, Any]) -> Any:
    import wandb

    settings = wandb.Settings(
        # The console, the command line and a diff of the code could each hold a secret.
        console="off",
        x_disable_meta=True,
        finish_timeout=wandb.setup().settings.finish_timeout or _FINISH_SECONDS,
    )
    if not _is_online():
        return wandb.init(**options, settings=settings)
    try:
        return wandb.init(**options, settings=settings, resume="allow")
    except Exception as error:
        run = wandb.init(**options, settings=settings, mode="offline")
        _log.warning(
            "Cannot start the W&B run: %s. It is logged offline. To upload it: wandb sync %s",
            *(first_line(error), Path(run.dir).parent),
        )
        return run

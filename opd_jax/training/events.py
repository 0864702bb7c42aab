"""TensorBoard's events, through CLU."""

import tempfile
import time
from pathlib import Path
from typing import Any

from opd_jax import storage

_UPLOAD_SECONDS = 60.0


class Events:
    """A bucket has no append, so its file grows on the local disk and is copied now and then."""

    def __init__(self, workdir: Path) -> None:
        # This loads TensorFlow, which takes seconds and which nothing else needs.
        from clu import metric_writers

        self._workdir, self._uploaded = workdir, time.monotonic()
        self._local = tempfile.TemporaryDirectory() if storage.is_remote(workdir) else None
        folder = self._local.name if self._local else str(workdir)
        self.writer: Any = metric_writers.AsyncWriter(metric_writers.SummaryWriter(folder))

    def upload(self, *, only_if_due: bool = False) -> None:
        if self._local and not (
            only_if_due and time.monotonic() < self._uploaded + _UPLOAD_SECONDS
        ):
            self.writer.flush()
            for path in Path(self._local.name).iterdir():
                storage.write_whole(self._workdir / path.name, path.read_bytes())
            self._uploaded = time.monotonic()

    def close(self) -> None:
        self.upload()
        self.writer.close()
        if self._local:
            self._local.cleanup()

"""CLU's writers: TensorBoard's events, and any others beside it."""

import tempfile
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opd_jax import storage

_UPLOAD_SECONDS = 60.0


class Events:
    """A bucket has no append, so its file grows on the local disk and is copied now and then."""

    def __init__(self, workdir: Path, tensorboard: bool = True, others: Sequence[Any] = ()) -> None:
        # This loads TensorFlow, which takes seconds and which nothing else needs.
        from clu import metric_writers

        self._workdir, self._uploaded = workdir, time.monotonic()
        is_copied = tensorboard and storage.is_remote(workdir)
        self._local = tempfile.TemporaryDirectory() if is_copied else None
        folder = self._local.name if self._local else str(workdir)
        boards = [metric_writers.SummaryWriter(folder)] if tensorboard else []
        self._board = metric_writers.AsyncMultiWriter(boards)
        self._others = metric_writers.MultiWriter(others)
        self.writer: Any = metric_writers.MultiWriter([self._board, self._others])

    def write_text(self, step: int, name: str, text: str) -> None:
        # Indented, so that TensorBoard shows it as text and not as Markdown.
        self._board.write_texts(step, {name: textwrap.indent(text, "    ")})
        self._others.write_texts(step, {name: text})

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

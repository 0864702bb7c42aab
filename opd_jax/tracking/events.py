"""This joins CLU's writers: TensorBoard's, and any others beside it."""

import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opd_jax import storage

_UPLOAD_SECONDS = 60.0


class Events:
    """A bucket has no append, so its file grows on the local disk and is copied now and then."""

    def __init__(self, workdir: Path, tensorboard: bool, others: Sequence[Any]) -> None:
        # This loads TensorFlow, which takes seconds and which nothing else needs.
        from clu import metric_writers

        self._mirror, self._uploaded = storage.Mirror(workdir), time.monotonic()
        boards = [metric_writers.SummaryWriter(str(self._mirror.local))] if tensorboard else []
        self._board = metric_writers.AsyncMultiWriter(boards)
        self._others = metric_writers.MultiWriter(others)
        self.writer: Any = metric_writers.MultiWriter([self._board, self._others])

    def write_text(self, step: int, name: str, text: str) -> None:
        # Indented, so that TensorBoard shows it as text and not as Markdown.
        self._board.write_texts(step, {name: textwrap.indent(text, "    ")})
        self._others.write_texts(step, {name: text})

    def upload(self, *, only_if_due: bool = False) -> None:
        if not only_if_due or time.monotonic() >= self._uploaded + _UPLOAD_SECONDS:
            self._mirror.upload(self.writer.flush)
            self._uploaded = time.monotonic()

    def close(self) -> None:
        self.upload()
        self.writer.close()
        self._mirror.close()

"""This keeps a run's latest checkpoints and its best one. Frozen weights are never in them."""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.evaluation import scores
from opd_jax.models import lora
from opd_jax.models.decoder import Decoder
from opd_jax.workdir.checkpoint_folder import CheckpointFolder, Damaged

_log = logging.getLogger(__name__)

Tree = TypeVar("Tree")


def kept_by(workdir: Path, folder: str = "checkpoints") -> CheckpointFolder:
    """Opens a run's checkpoints for reading, even while it trains."""
    return CheckpointFolder(workdir / folder, only_read=True)


class Checkpoints:
    """These are the student and its optimiser at the last `checkpoint.keep` saves."""

    def __init__(self, workdir: Path, settings: schema.Checkpoint) -> None:
        self._settings = settings
        self._last_save = time.monotonic()
        self._folder = CheckpointFolder(workdir / "checkpoints")

    @property
    def latest_step(self) -> int:
        return max(self._folder.steps, default=0)

    def due(self, step: int) -> bool:
        """Decides by host 0's clock, so that hosts agree. Raises if the last write has failed."""
        self._folder.check()
        every, minutes = self._settings.every, self._settings.every_minutes
        return bool(every and step % every == 0) or hosts.from_first(
            lambda: 0 < 60 * minutes <= time.monotonic() - self._last_save
        )

    def save(self, step: int, arrays: Any) -> None:
        """Returns once the arrays are copied. They are written in the background."""
        kept = [*self._folder.steps, step][-self._settings.keep :]
        self._folder.save(step, arrays, kept)
        self._last_save = time.monotonic()

    def restore_latest(self, shapes: Tree) -> tuple[int, Tree]:
        """Returns the step and the arrays of the latest checkpoint that can be read."""
        problems = []
        for step in reversed(self._folder.steps):
            try:
                restored = self._folder.restore(step, shapes)
            except Damaged as error:
                problems.append(f"{self._folder.directory / str(step)}: {error}")
                continue
            for problem in problems:
                _log.warning("Cannot read the checkpoint %s. Using step %d instead.", problem, step)
            return step, restored
        raise UserError(
            f"Cannot read the checkpoint {'; nor '.join(problems)}. Restore one from a copy, or "
            "move the checkpoints and export folders away to train from the start."
        )

    def set_aside_after(self, step: int) -> None:
        """Makes way for the later steps, which the run is about to write again."""
        for later in [later for later in self._folder.steps if later > step]:
            self._folder.set_aside(later)

    def wait(self) -> None:
        self._folder.wait()

    def close(self) -> None:
        self._folder.close()


class BestCheckpoint:
    """This keeps the student from the evaluation with the best value of `checkpoint.best`.

    A checkpoint carries its own score, so the two cannot part in a crash.
    """

    def __init__(self, workdir: Path, resumed_step: int = 0) -> None:
        self._resumed_step = resumed_step
        self._folder = CheckpointFolder(workdir / "checkpoints_best")
        saved = {step: own for step in self._folder.steps if (own := self._folder.metadata(step))}
        # A crash can leave the one before too.
        self.step = max(saved, key=lambda step: saved[step]["number"], default=None)
        self._kept: Any = {"number": 0} if self.step is None else saved[self.step]

    def offer(
        self, step: int, student: Decoder, metrics: Mapping[str, float], metric: str, *bases: str
    ) -> None:
        """Values are compared only if they have the same basis: problems, sampling, grading.

        `bases` are the ways in which this one may have been stored. The first is today's.
        """
        value, sign = metrics[metric], 1 if scores.is_accuracy(metric) else -1
        if not math.isfinite(value):
            return
        if self._kept.get("metric") == metric and self._kept.get("basis") in bases:
            if step == self.step or sign * value <= sign * self._kept["value"]:
                return
        elif self.step is not None:
            if step <= self._resumed_step:  # A new search needs new weights to choose among.
                return
            self._folder.set_all_aside(
                "checkpoint.best or its evaluation has changed, and the search starts anew"
            )
        kept = {
            "metric": metric,
            "basis": bases[0],
            "value": value,
            "number": self._kept["number"] + 1,
        }
        self._folder.save(step, {"student": lora.trainable(student)}, keep=(), **kept)
        self._folder.wait()
        self.step, self._kept = step, kept

    def restore(self, shapes: lora.Trainable) -> lora.Trainable:
        assert self.step is not None
        _log.info(
            "The best %s is %.4g, at step %d.", self._kept["metric"], self._kept["value"], self.step
        )
        try:
            return self._folder.restore(self.step, {"student": shapes})["student"]
        except Damaged as error:
            raise UserError(
                f"Cannot read the checkpoint {self._folder.directory / str(self.step)}: {error}. "
                "Move that folder away to go on without it."
            ) from error

    def close(self) -> None:
        self._folder.close()

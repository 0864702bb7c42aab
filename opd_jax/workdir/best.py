"""Keeps the student's weights from the evaluation with the best value of `checkpoint.best`."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opd_jax.evaluation import scores
from opd_jax.models import lora, weights
from opd_jax.models.decoder import Decoder
from opd_jax.workdir import checkpoints
from opd_jax.workdir.checkpoint_folder import CheckpointFolder

_log = logging.getLogger(__name__)


class BestCheckpoint:
    """A checkpoint carries its own score, so the two cannot part in a crash."""

    def __init__(self, workdir: Path, resumed_step: int = 0) -> None:
        self._resumed_step = resumed_step
        self._folder = CheckpointFolder(workdir / "checkpoints_best")
        saved = {step: own for step in self._folder.steps if (own := self._folder.metadata(step))}
        # A crash can leave the one before too.
        self.step = max(saved, key=lambda step: saved[step]["number"], default=None)
        self._kept: Any = {"number": 0} if self.step is None else saved[self.step]

    def _is_by(self, metric: str, basis: str) -> bool:
        return (self._kept.get("metric"), self._kept.get("basis")) == (metric, basis)

    def offer(
        self, step: int, student: Decoder, metrics: Mapping[str, float], metric: str, basis: str
    ) -> None:
        """Values are compared only if they have the same `basis`: problems, sampling, grading."""
        value, sign = metrics[metric], 1 if scores.is_accuracy(metric) else -1
        if not math.isfinite(value):
            return
        if self._is_by(metric, basis):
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
            "basis": basis,
            "value": value,
            "number": self._kept["number"] + 1,
        }
        arrays = weights.by_name({"student": lora.trainable(student)})
        self._folder.save(step, arrays, keep=(), **kept)
        self._folder.wait()
        self.step, self._kept = step, kept

    def restore(self, shapes: lora.Trainable) -> lora.Trainable:
        assert self.step is not None
        _log.info(
            "The best %s is %.4g, at step %d.", self._kept["metric"], self._kept["value"], self.step
        )
        return checkpoints.restore(self._folder, self.step, {"student": shapes})["student"]

    def close(self) -> None:
        self._folder.close()

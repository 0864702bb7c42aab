"""Orbax checkpoints of the student and its optimiser. Frozen weights are never in them."""

import logging
import time
from pathlib import Path
from typing import Any, TypeVar

import orbax.checkpoint as ocp

from opd_jax import hosts, storage
from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import weights
from opd_jax.step.optimizer import TrainState
from opd_jax.workdir.checkpoint_folder import CheckpointFolder, Unreadable

_log = logging.getLogger(__name__)

Tree = TypeVar("Tree")


class Checkpoints:
    """Arrays have flat names, so the format does not depend on any library's classes."""

    def __init__(self, workdir: Path, settings: schema.Checkpoint) -> None:
        self._settings = settings
        self._last_save = time.monotonic()
        self._folder = CheckpointFolder(workdir / "checkpoints")

    @property
    def latest_step(self) -> int:
        return max(self._folder.steps, default=0)

    def due(self, step: int) -> bool:
        """The same on every host: host 0's clock decides. Raises if the last write has failed."""
        self._folder.check()
        every, minutes = self._settings.every, self._settings.every_minutes
        return bool(every and step % every == 0) or hosts.from_first(
            lambda: 0 < 60 * minutes <= time.monotonic() - self._last_save
        )

    def save(self, step: int, state: TrainState | dict[str, Any]) -> None:
        """Returns once the arrays are copied. They are written in the background."""
        kept = [*self._folder.steps, step][-self._settings.keep :]
        arrays = state.without_base() if isinstance(state, TrainState) else state
        self._folder.save(step, weights.by_name(arrays), kept)
        self._last_save = time.monotonic()

    def restore(self, step: int, shapes: Tree) -> Tree:
        """Fills `shapes`, which is an abstract `TrainState` or a dict of some of its fields."""
        return restore(self._folder, step, shapes)

    def restore_latest(self, shapes: Tree) -> tuple[int, Tree]:
        """The latest checkpoint that can be read, and its step."""
        problems = []
        for step in reversed(self._folder.steps):
            try:
                restored = _read(self._folder, step, shapes)
            except Unreadable as error:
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
        """The run is about to write those steps again."""
        for later in [later for later in self._folder.steps if later > step]:
            self._folder.set_aside(later)

    def wait(self) -> None:
        self._folder.wait()

    def close(self) -> None:
        self._folder.close()


def restore(manager: CheckpointFolder | ocp.CheckpointManager, step: int, shapes: Tree) -> Tree:
    """Orbax's own manager is accepted for callers outside opd_jax."""
    if not isinstance(manager, CheckpointFolder):
        manager = CheckpointFolder(storage.locate(str(manager.directory)), tidy=False)
    try:
        return _read(manager, step, shapes)
    except Unreadable as error:
        raise UserError(
            f"Cannot read the checkpoint {manager.directory / str(step)}: {error}. "
            "Move that folder away to go on without it."
        ) from error


def _read(folder: CheckpointFolder, step: int, shapes: Tree) -> Tree:
    wanted: Any = weights.by_name(shapes)
    arguments = ocp.args.PyTreeRestore(
        wanted, ocp.checkpoint_utils.construct_restore_args(wanted), partial_restore=True
    )
    arrays = folder.restore(step, arguments)
    return weights.map_named(lambda name, _: arrays[name], shapes)

"""The loop calls these after each step, in the order of this file.

A step that is not sound raises before any later hook sees it, so nothing of it is kept.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from opd_jax import hosts
from opd_jax.errors import BrokenRun, UserError
from opd_jax.sources.guided import HookFailed
from opd_jax.training.callbacks import Callbacks
from opd_jax.training.evaluations import Evaluations
from opd_jax.training.reporter import Reporter
from opd_jax.training.soundness import Soundness
from opd_jax.training.trainer import Finished, Trainer
from opd_jax.training.watch import Watch
from opd_jax.workdir.checkpoints import Checkpoints

# A step has a part for each task that it trained.
Parts = Sequence[Finished]


@dataclasses.dataclass
class Hooks:
    trainer: Trainer
    soundness: Soundness
    reporter: Reporter
    watch: Watch
    checkpoints: Checkpoints
    # One for each task.
    evaluations: Sequence[Evaluations]
    # The last step that was sound, and the last of the run.
    done: int
    steps: int
    callbacks: Callbacks
    # Whether a callback has ended the run.
    is_stopped: bool = False

    @property
    def after_step(self) -> list[Callable[[Parts], None]]:
        return [
            self.check,
            self.reporter.log,
            self.stop_at_alarm,
            self.checkpoint,
            self.evaluate,
            self.call_back,
        ]

    def check(self, parts: Parts) -> None:
        for finished in parts:
            self._require_no(self.soundness.of_step(finished), finished.step)
        self.done = parts[0].step

    def stop_at_alarm(self, parts: Parts) -> None:
        if not parts[0].task.settings.alarms.stop:
            return
        self.reporter.wait()  # Or the step at which it stops would depend on timing.
        if alarmed := self.watch.stop_after(self.done):
            self.save_and_wait()
            hosts.barrier()  # The first host to raise ends the others' work.
            raise alarmed

    def checkpoint(self, parts: Parts) -> None:
        step = self.done
        # Benchmarks can take hours. After a checkpoint, they resume where they stopped.
        before_benchmarks = any(own.due(step) and own.has_benchmarks for own in self.evaluations)
        if step == self.steps or self.checkpoints.due(step) or before_benchmarks:
            self._save()

    def evaluate(self, parts: Parts) -> None:
        self._evaluate([own for own in self.evaluations if own.due(self.done)])

    def call_back(self, parts: Parts) -> None:
        if not self.callbacks.functions:
            return
        failure, added, is_stopped = None, dict[str, float](), False
        try:
            added, is_stopped = self.callbacks(self.done, *self.reporter.latest())
        except UserError as error:
            failure = error
        # Every host saves if any has to, or the others would wait for it.
        failed, stopped = map(any, zip(*hosts.all_gather([bool(failure), is_stopped]), strict=True))
        if added:
            self.reporter.report(self.done, added)
        if failed or stopped:
            self.save_and_wait()
        if failed:
            hosts.barrier()
            cause = failure or "A callback failed on another host."
            raise UserError(f"{cause} Step {self.done} has a checkpoint.") from failure
        self.is_stopped = stopped

    @contextlib.contextmanager
    def saving_if_the_hook_fails(self) -> Iterator[None]:
        try:
            yield
        except HookFailed as error:
            self.save_and_wait()
            hosts.barrier()
            kept = f" Step {self.done} has a checkpoint, for fork_from." if self.done else ""
            raise UserError(f"{error}{kept}") from error

    def before_first_step(self) -> None:
        self._evaluate([own for own in self.evaluations if own.is_pending(self.done)])

    def save_and_wait(self) -> int:
        self._save()
        self.checkpoints.wait()
        return self.done

    def _save(self) -> None:
        if self.done > self.checkpoints.latest_step:
            self._require_sound_weights()
            # A checkpoint is never ahead of the logs, or a resumed run would have a gap in them.
            self.reporter.wait()
            self.checkpoints.save(self.done, self.trainer.state.without_base())

    def _evaluate(self, due: Sequence[Evaluations]) -> None:
        if due:
            self._require_sound_weights()
        for evaluation in due:
            self.reporter.wait()  # So that what the two print stays in order.
            if scalars := evaluation(self.done, self.trainer):
                self.reporter.report(self.done, scalars)
                self.reporter.wait()

    def _require_sound_weights(self) -> None:
        self._require_no(self.soundness.of_weights(self.trainer.state.student), self.done)

    def _require_no(self, fault: str, step: int) -> None:
        if fault:
            self.reporter.report(step, {"train/failed": 1})
            self.reporter.wait()
            self.checkpoints.wait()
            hosts.barrier()
            last = self.checkpoints.latest_step
            kept = f" The last checkpoint is of step {last}." if last else ""
            raise BrokenRun(f"Step {step} was not kept. {fault}{kept}")

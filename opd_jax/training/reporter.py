"""Grades and logs finished steps in the background, in order, while the device goes on."""

import collections
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opd_jax import hosts
from opd_jax.data.examples import Example
from opd_jax.evaluation import attempts, shared_grading
from opd_jax.grading import GraderPool
from opd_jax.setup.task import Setup
from opd_jax.step.program import StepOutputs
from opd_jax.tracking import console, metrics
from opd_jax.tracking.logs import Logs
from opd_jax.training import writer_step
from opd_jax.training.trainer import Finished
from opd_jax.training.watch import Watch

# Steps that may wait for their grades before training waits too. Each holds its rollout.
_BACKLOG = 8


class Reporter:
    """`setup` and `graders` are those of the steps that are reported without their own."""

    def __init__(
        self,
        setup: Setup,
        logs: Logs,
        progress: console.Progress,
        graders: GraderPool,
        watch: Watch | None = None,
    ) -> None:
        self._setup, self._logs, self._progress, self._watch = setup, logs, progress, watch
        self._graders = {setup.name: graders}
        self._worker = ThreadPoolExecutor(1, "opd_jax-reports")
        self._channel = hosts.Channel("reports")
        self._pending: collections.deque[Future[None]] = collections.deque()

    def report(
        self, step: int, scalars: Mapping[str, float], outputs: StepOutputs | None = None
    ) -> None:
        """Returns at once, or raises what went wrong with an earlier step's report.

        `outputs` is for a loop of one task on data. The training loop uses `report_task`.
        """
        if outputs:
            finished = Finished(outputs, 0, self._setup.prompts.for_step(step))
            self._submit(self._write_step, step, scalars, finished, self._setup, step)
        else:
            self._submit(self._write, step, scalars)

    def report_task(
        self,
        step: int,
        scalars: Mapping[str, float],
        finished: Finished,
        setup: Setup,
        task_step: int,
        graders: GraderPool,
    ) -> None:
        self._graders[setup.name] = graders
        self._submit(self._write_step, step, scalars, finished, setup, task_step)

    def _submit(self, function: Callable[..., None], *arguments: Any) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) >= _BACKLOG):
            hosts.wait_for(self._pending.popleft())
        self._pending.append(self._worker.submit(function, *arguments))

    def wait(self) -> None:
        while self._pending:
            hosts.wait_for(self._pending.popleft())
        self._logs.flush()

    def close(self) -> None:
        """Drops what is not written yet: those steps have no checkpoint, and will run again."""
        self._worker.shutdown(wait=False, cancel_futures=True)
        for graders in self._graders.values():
            graders.close()
        self._worker.shutdown()

    def _write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._logs.write_scalars(step, scalars)
        self._progress.show(step, scalars)

    def _write_step(
        self,
        step: int,
        scalars: Mapping[str, float],
        finished: Finished,
        setup: Setup,
        task_step: int,
    ) -> None:
        outputs, examples = finished.outputs, finished.examples
        metrics.warn_of_skipped_updates(step, outputs)
        written = finished.written
        grades = (written and written.grades) or self._grade(setup, outputs, examples)
        scalars = {**scalars, **metrics.of_grades(list(grades.values()))}
        if setup.settings.log.signals:
            scalars |= metrics.of_text(setup.pair.student.chat, outputs.rollout)
        # By the task's own count, or tasks that alternate would never all be saved.
        if examples and (every := setup.settings.log.rollouts_every) and task_step % every == 0:
            notes = _notes(setup.name, finished)
            self._logs.write_rollout(step, outputs, examples, grades, notes)
        self._write(step, scalars | metrics.of_task(setup.name, scalars))
        if self._watch:
            self._watch.look(self._logs.history, setup.name)

    def _grade(
        self, setup: Setup, outputs: StepOutputs, examples: Sequence[Example]
    ) -> shared_grading.Grades:
        chat = setup.pair.student.chat
        submitted = attempts.of_rollout(chat, examples, outputs.rollout, setup.graded)
        return shared_grading.by_key(self._graders[setup.name], submitted, self._channel)


def _notes(task: str, finished: Finished) -> list[dict[str, Any]]:
    """What else is saved with the responses to each prompt."""
    named = {"task": task} if task else {}
    if finished.written:
        return [named | {**own} for own in writer_step.notes(finished.written)]
    if not finished.played:
        return [named] * len(finished.examples)
    return [
        named
        | {"episode": number, "turn": turn, "seed": episode.seed}
        | {key: getattr(move.answer, key) for key in ("action", "observation", "valid", "failure")}
        | {"success": episode.latest.success, "score": episode.latest.score}
        for number, episode in enumerate(finished.played.episodes)
        for turn, move in enumerate(episode.moves)
    ]

"""The reporter grades and logs finished steps in order, while the device goes on."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from opd_jax import hosts
from opd_jax.data import attempts
from opd_jax.diagnostics import sampler_gap
from opd_jax.grading import GraderPool
from opd_jax.planning import chips, roofline
from opd_jax.tracking import console, metrics
from opd_jax.tracking.logs import Logs
from opd_jax.training.trainer import Finished
from opd_jax.training.watch import Watch

# Steps that may wait for their grades before training waits too. Each holds its rollout.
_BACKLOG = 8


class Reporter:
    """Its methods return at once, or raise what went wrong with an earlier step's report."""

    def __init__(
        self,
        logs: Logs,
        progress: console.Progress,
        graders: Mapping[str, GraderPool],
        watch: Watch,
        keeps_responses: bool,
    ) -> None:
        self._keeps_responses, self._responses = keeps_responses, list[dict[str, Any]]()
        self._logs, self._progress, self._graders, self._watch = logs, progress, graders, watch
        self._worker = ThreadPoolExecutor(1, "opd_jax-reports")
        self._channel = hosts.Channel("reports")
        self._pending: collections.deque[Future[None]] = collections.deque()

    def log(self, parts: Sequence[Finished]) -> None:
        self._submit(self._write_step, parts, [*map(_scalars, parts)])

    def latest(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Waits for the last step's metrics, and with `keeps_responses` its responses."""
        self.wait()
        return self._logs.history[-1], self._responses

    def report(self, step: int, scalars: Mapping[str, float]) -> None:
        self._submit(self._write, step, scalars)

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

    def _submit(self, function: Callable[..., None], *arguments: Any) -> None:
        while self._pending and (self._pending[0].done() or len(self._pending) >= _BACKLOG):
            hosts.wait_for(self._pending.popleft())
        self._pending.append(self._worker.submit(function, *arguments))

    def _write(self, step: int, scalars: Mapping[str, float]) -> None:
        self._logs.write_scalars(step, scalars)
        self._progress.show(step, scalars)

    def _write_step(self, parts: Sequence[Finished], scalars: list[dict[str, float]]) -> None:
        first, responses = parts[0], []
        # By the task's own count, or tasks that alternate would never all be saved.
        every = first.task.settings.log.rollouts_every
        is_saved = every and first.task_step % every == 0
        for finished, own in zip(parts, scalars, strict=True):
            task, outputs = finished.task, finished.outputs
            chat, examples = task.pair.student.chat, finished.collected.examples
            metrics.warn_of_skipped_updates(first.step, outputs)
            grades = finished.collected.grades or attempts.grade_rows(
                self._graders[task.name], chat, task.graded, self._channel, examples, outputs.rows
            )
            own |= metrics.of_grades(list(grades.values()), task.settings.eval.grader)
            if task.settings.log.signals:
                own |= metrics.of_text(chat, outputs.rows)
            if self._keeps_responses or (is_saved and not hosts.index()):
                responses += self._logs.responses(outputs, examples, _notes(finished, grades))
        if is_saved and responses:
            self._logs.write_rollout(first.step, responses)
        self._responses = responses
        by_task = {finished.task.name: own for finished, own in zip(parts, scalars, strict=True)}
        shares = [finished.source.spec.share for finished in parts]
        self._write(first.step, metrics.of_tasks(by_task, shares))
        for name in by_task:
            self._watch.look(self._logs.history, name)


def _notes(finished: Finished, grades: attempts.Grades) -> list[dict[str, Any]]:
    task, collected = finished.task, finished.collected
    common = ({"task": task.name} if task.name else {}) | {"writer": finished.source.writer}
    notes = [common | {**own} for own in collected.notes or [{}] * len(collected.examples)]
    for row, grade in grades.items():
        notes[row] |= dataclasses.asdict(grade)
    return notes


def _scalars(finished: Finished) -> dict[str, float]:
    task, collected, outputs = finished.task, finished.collected, finished.outputs
    scalars = metrics.of_step(outputs, finished.seconds) | metrics.of_alignment(
        outputs.rows, task.pair.tables
    )
    scalars |= metrics.of_work(
        outputs, collected.decoded, (e.student_ids for e in collected.examples)
    )
    scalars |= {**finished.scalars, **collected.metrics, **task.data.metrics(finished.task_step)}
    scalars |= {name: seconds / finished.seconds for name, seconds in collected.times.items()}
    rollout = task.settings.rollout
    if rollout.grow_steps:
        scalars["rollout/cap"] = rollout.cap(finished.step)
    if rollout.stop_loops and finished.source.samplers():
        scalars |= metrics.of_stopped_loops(outputs.rows, rollout.cap(finished.step), scalars)
    if not (finished.source.is_on_policy and outputs.updates.gap_positions[0]):
        scalars.pop(sampler_gap.METRIC, None)
    if task.method.student_share:
        scalars["rollout/by_student"] = float(finished.source.is_on_policy)
    if collected.examples and (chip := chips.KNOWN.get(task.mesh.devices.flat[0].device_kind)):
        rows = collected.real(collected.batch.rows)
        used, prompt_R = np.unique(rows.prompt_R, return_inverse=True)
        prompts_P = np.asarray(collected.batch.prompts.student.lengths_P)[used]
        samplers = [sampler.model for sampler in finished.source.samplers()]
        work = roofline.of_step(
            task.settings,
            task.job,
            samplers,
            prompts_P,
            prompt_R,
            rows.lengths_R,
            passes=int(collected.decoded.passes),
        )
        scalars |= roofline.utilisation(work, chip, finished.seconds)
    return scalars

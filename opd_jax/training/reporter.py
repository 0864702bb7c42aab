"""Grades and logs finished steps in the background, in order, while the device goes on."""

import collections
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from opd_jax import hosts
from opd_jax.evaluation import attempts
from opd_jax.evaluation.shared_grading import SharedGrades
from opd_jax.step.program import StepOutputs
from opd_jax.tasks.examples import Example
from opd_jax.tasks.grading import Grade, GraderPool
from opd_jax.training import console, metrics
from opd_jax.training.logs import Logs
from opd_jax.training.preparation import Setup

# Steps that may wait for their grades before training waits too. Each holds its rollout.
_BACKLOG = 8


class Reporter:
    def __init__(
        self, setup: Setup, logs: Logs, progress: console.Progress, graders: GraderPool
    ) -> None:
        self._setup, self._logs, self._progress, self._graders = setup, logs, progress, graders
        self._worker = ThreadPoolExecutor(1, "opd_jax-reports")
        self._channel = hosts.Channel("reports")
        self._pending: collections.deque[Future[None]] = collections.deque()

    def report(
        self, step: int, scalars: Mapping[str, float], outputs: StepOutputs | None = None
    ) -> None:
        """Returns at once, or raises what went wrong with an earlier step's report."""
        while self._pending and (self._pending[0].done() or len(self._pending) >= _BACKLOG):
            hosts.wait_for(self._pending.popleft())
        examples = self._setup.prompts.for_step(step) if outputs else []
        self._pending.append(self._worker.submit(self._write, step, scalars, outputs, examples))

    def wait(self) -> None:
        while self._pending:
            hosts.wait_for(self._pending.popleft())
        self._logs.flush()

    def close(self) -> None:
        """Drops what is not written yet: those steps have no checkpoint, and will run again."""
        self._worker.shutdown(wait=False, cancel_futures=True)
        self._graders.close()
        self._worker.shutdown()

    def _write(
        self,
        step: int,
        scalars: Mapping[str, float],
        outputs: StepOutputs | None,
        examples: Sequence[Example],
    ) -> None:
        if outputs:
            metrics.warn_of_skipped_updates(step, outputs)
            grades = self._grade(outputs, examples)
            scalars = {**scalars, **metrics.of_grades(list(grades.values()))}
            every = self._setup.settings.log.rollouts_every
            if every and step % every == 0:
                self._logs.write_rollout(step, outputs, examples, grades)
        self._logs.write_scalars(step, scalars)
        self._progress.show(step, scalars)

    def _grade(
        self, outputs: StepOutputs, examples: Sequence[Example]
    ) -> dict[tuple[int, ...], Grade]:
        """By prompt and sample, for the problems that can be graded."""
        rollout = outputs.rollout
        submitted = {
            row: attempts.attempt(
                self._setup.pair.student.chat,
                examples[row[0]].problem,
                rollout.ids_PGT[row][:length].tolist(),
                bool(rollout.truncated_PG[row]),
            )
            for row, length in np.ndenumerate(rollout.lengths_PG)
            if attempts.is_covered(examples[row[0]].problem, self._setup.graded)
        }
        grades = SharedGrades(self._graders, list(submitted.values()), self._channel)
        return dict(zip(submitted, grades.result(), strict=True))

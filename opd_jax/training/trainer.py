"""The trainer holds a run's models on the devices, and runs any task's step on them."""

import dataclasses
import functools
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from opd_jax import hosts
from opd_jax.compiling import Program
from opd_jax.data import attempts
from opd_jax.grading import GraderPool
from opd_jax.models import importing, lora, weights
from opd_jax.planning import memory
from opd_jax.setup import devices
from opd_jax.setup.task import Task
from opd_jax.sources.base import Collected, Learner, Models, Source
from opd_jax.sources.mixture import Mixture
from opd_jax.step import optimizer
from opd_jax.step.learn import StepOutputs
from opd_jax.step.optimizer import TrainState
from opd_jax.training.frozen import FrozenModels

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Finished:
    """This is what the hooks learn of one task's step. All of it is on the host."""

    step: int
    task: Task
    # How many steps the task has had, with this one.
    task_step: int
    source: Source
    collected: Collected
    # Without the rows of padding, and so with one row for each of `collected.examples`.
    outputs: StepOutputs
    # The trainer's own metrics.
    scalars: dict[str, float]
    seconds: float


class Trainer:
    """It loads the models and compiles every task's step. `restored` is a checkpoint's state."""

    def __init__(
        self,
        tasks: Sequence[Task],
        restored: TrainState | None,
        graders: Mapping[str, GraderPool],
        mixture: Mixture | None = None,
    ) -> None:
        _log.info("Loading the models.")
        self._tasks, self._graders, self._frozen = tasks, graders, FrozenModels(tasks)
        self.mixture = mixture
        self.state = _whole_state(tasks[0], restored)
        if not restored:
            self.state = self.state.carrying(carried_by(tasks), tasks[0].mesh)
        self._tables = {task.name: devices.pair_tables(task.pair, task.mesh) for task in tasks}

        # The largest shapes now, so that a lack of memory shows before anything is sampled.
        _log.info("Compiling the step.")
        started = time.perf_counter()
        for program in self._programs():
            compiled = program.compile()
            # Also a sampler's, and one that an earlier run compiled.
            if tasks[0].settings.mesh.check_memory:
                memory.require_program_fits(compiled, jax.devices())
        self._unreported = {"perf/compile_seconds": time.perf_counter() - started}

    def _programs(self) -> Iterator[Program]:
        if self.mixture:
            yield from self.mixture.programs([*map(self.learner, self._tasks)])
            return
        for task in reversed(self._tasks):
            for source in task.method.sources:
                yield from source.programs(self.learner(task))

    def learner(self, task: Task, step: int = 0, task_step: int = 0) -> Learner:
        """Returns the task's models as they are now. They last until the next call."""
        settings, frozen = task.settings, self._frozen.of(task)
        rate = optimizer.learning_rate(settings.optimizer, step, settings.steps) if step else 0.0
        check = functools.partial(memory.require_program_fits, devices=jax.devices())
        return Learner(
            task.method.spec,
            task.mesh,
            self.state,
            frozen,
            *self._tables[task.name],
            settings.seed,
            step,
            rate,
            check if settings.mesh.check_memory else None,
            task.name,
            task_step,
        )

    def step(self, step: int, task: Task, task_step: int) -> Finished:
        started = time.perf_counter()
        source, learner = task.method.at(task_step), self.learner(task, step, task_step)
        models = self._models(learner, task)
        self.state, collected, outputs = hosts.interruptible(
            lambda: source.step(learner, models, task.data.for_step)
        )
        return _finished(task, learner, source, collected, outputs, *self._totals(started))

    def mixed_step(self, step: int) -> list[Finished]:
        """Returns each task's part of it."""
        started, tasks, mixture = time.perf_counter(), self._tasks, self.mixture
        assert mixture
        learners = [self.learner(task, step, step) for task in tasks]
        models, draws = [*map(self._models, learners, tasks)], [task.data.at for task in tasks]
        self.state, collected, outputs = hosts.interruptible(
            lambda: mixture.step(learners, models, draws)
        )
        totals = self._totals(started)
        parts = zip(tasks, learners, mixture.sources, collected, outputs, strict=True)
        return [_finished(*part, *totals) for part in parts]

    def _models(self, learner: Learner, task: Task) -> Models:
        graders, chat = self._graders[task.name], task.pair.student.chat
        channel = hosts.Channel("rewards")
        grade = functools.partial(attempts.grade_rows, graders, chat, task.graded, channel)
        return Models(learner.student, learner.teacher, task.pair, grade)

    def _totals(self, started: float) -> tuple[dict[str, float], float]:
        """Returns the metrics that a step's tasks have in common, and the seconds that it took."""
        scalars, self._unreported = self._unreported, {}
        scalars["train/skipped_updates"] = int(self.state.skipped_updates)
        return scalars, time.perf_counter() - started

    def close(self) -> None:
        """Frees device memory even if a notebook's traceback still refers to this object."""
        sources = [source for task in self._tasks for source in task.method.sources]
        for source in self.mixture.sources if self.mixture else sources:
            source.close()
        self._frozen.close()
        weights.free(self.state)


def _finished(
    task: Task,
    learner: Learner,
    source: Source,
    collected: Collected,
    outputs: StepOutputs,
    scalars: dict[str, float],
    seconds: float,
) -> Finished:
    real = StepOutputs._make([*collected.real(outputs[:3]), *outputs[3:]])
    own = scalars | {"train/learning_rate": learner.rate}
    return Finished(learner.step, task, learner.task_step, source, collected, real, own, seconds)


def carried_by(tasks: Iterable[Task]) -> dict[str, Any]:
    return {key: own for task in tasks for key, own in task.method.carried(task.name).items()}


def _whole_state(task: Task, restored: TrainState | None) -> TrainState:
    """A checkpoint of adapters comes without their base, which is read from the model again."""
    adapters, member, mesh = task.settings.lora, task.pair.student, task.mesh
    if restored and not adapters.rank:
        return restored
    base = importing.load(member.source, member.architecture, mesh, frozen=adapters.rank > 0)
    if restored:
        student = lora.with_trainable(lora.attach(base, adapters), restored.student)
        return restored._replace(student=student)
    student = lora.start(base, adapters, mesh, task.settings.seed)
    has_average = task.method.spec.teacher == "average"
    return optimizer.initial_state(student, mesh, task.settings.optimizer, has_average)

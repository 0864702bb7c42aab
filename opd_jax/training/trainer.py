"""The compiled step, and the arrays that it works on."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opd_jax import hosts
from opd_jax.models import importing, weights
from opd_jax.rollout.episodes import Played
from opd_jax.step import optimizer, program
from opd_jax.tasks.examples import Example
from opd_jax.text.masks import TokenTables
from opd_jax.training.agent_step import AgentStep
from opd_jax.training.compiling import SplitStep, compile_checked, replicate, use_persistent_cache
from opd_jax.training.preparation import Setup
from opd_jax.training.teachers import Teachers

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    """A step's results, on the host."""

    outputs: program.StepOutputs
    # Since the run began.
    skipped_updates: int
    # For each prompt of the outputs.
    examples: list[Example]
    played: Played | None = None


class Trainer:
    """Loads the models and compiles the step. `state` resumes from a checkpoint.

    With `other_tasks`, `select` decides whose `teacher`, `tables` and `compiled` step it has.
    """

    def __init__(
        self,
        setup: Setup,
        state: optimizer.TrainState | None = None,
        other_tasks: Sequence[Setup] = (),
    ) -> None:
        use_persistent_cache()
        student, mesh = setup.pair.student, setup.mesh
        _log.info("Loading the models.")
        self._teachers = Teachers([setup, *other_tasks])
        self.state = state or optimizer.initial_state(
            importing.load(student.source, student.architecture, mesh), mesh
        )

        _log.info("Compiling the step.")
        started = time.perf_counter()
        self._by_task: dict[str, tuple[TokenTables, Any]] = {}
        for task in (*other_tasks, setup):
            self.select(task)
        self.compile_seconds = time.perf_counter() - started

    def select(self, setup: Setup, other_steps: int = 0) -> None:
        """`other_steps` of the run's steps so far went to other tasks, and drew other data."""
        self._setup, self._other_steps, self.teacher = setup, other_steps, self._teachers.of(setup)
        if setup.name not in self._by_task:
            tables = replicate(setup.pair.tables, setup.mesh)
            self._by_task[setup.name] = tables, self._compile(tables)
        self.tables, self.compiled = self._by_task[setup.name]

    def _compile(self, tables: TokenTables) -> Any:
        setup, models = self._setup, (self.state, self.teacher, tables)
        if setup.environment:
            return AgentStep(setup, *models)
        if setup.pair.aligner:
            return SplitStep(setup, setup.pair.aligner, *models, self.inputs(1))
        student = setup.pair.student.architecture
        step = program.jit_step(setup.settings, student, setup.mesh, setup.dtype)
        return compile_checked(setup, step, *models, self.inputs(1))

    def inputs(self, step: int) -> program.StepInputs:
        settings, prompts = self._setup.settings, self._setup.prompts
        batch = prompts.batch(prompts.for_step(step - self._other_steps))
        values = (batch, np.int32(settings.seed), np.int32(step), np.float32(self.rate(step)))
        return program.StepInputs(*replicate(values, self._setup.mesh))

    def rate(self, step: int) -> float:
        settings = self._setup.settings
        return optimizer.learning_rate(settings.optimizer, step, settings.steps)

    def start_step(self, step: int) -> program.StepOutputs:
        """Returns before the updates end. Reading the outputs, or the state, waits for them."""
        self.state, outputs = self.compiled(
            self.state, self.teacher, self.tables, self.inputs(step)
        )
        return outputs

    def run_step(self, step: int) -> Finished:
        return hosts.interruptible(self._run_step, step)

    def _run_step(self, step: int) -> Finished:
        played, task_step = None, step - self._other_steps
        if self._setup.environment:
            played = self.compiled.play(self.state.student, self.tables, step, task_step)
            self.state, outputs = self.compiled.learn(
                self.state, self.teacher, self.tables, played.moves, step, self.rate(step)
            )
            examples = [move.example for move in played.moves]
        else:
            outputs = jax.device_get(self.start_step(step))
            examples = self._setup.prompts.for_step(task_step)
        return Finished(outputs, int(self.state.skipped_updates), examples, played)

    def close(self) -> None:
        """Frees device memory even if a notebook's traceback still refers to this object."""
        for _, compiled in self._by_task.values():
            if isinstance(compiled, AgentStep):
                compiled.close()
        self._teachers.close()
        weights.free(self.state)

"""The compiled step, and the arrays that it works on."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opd_jax import hosts, sharding
from opd_jax.data.examples import Example
from opd_jax.grading import GraderPool
from opd_jax.models import importing, lora, weights
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import advantages
from opd_jax.sampling.episodes import Played
from opd_jax.setup.task import Setup
from opd_jax.step import optimizer, program, roles, writing
from opd_jax.text.masks import TokenTables
from opd_jax.training.agent_step import AgentStep
from opd_jax.training.compiling import SplitStep, compile_checked, use_persistent_cache
from opd_jax.training.teachers import Teachers
from opd_jax.training.writer_step import Models, WriterStep, Written

_log = logging.getLogger(__name__)


class Finished(NamedTuple):
    """A step's results, on the host."""

    outputs: program.StepOutputs
    # Since the run began.
    skipped_updates: int
    # For each prompt of the outputs.
    examples: list[Example]
    played: Played | None = None
    written: Written | None = None
    rewards_PG: np.ndarray | None = None


class Trainer:
    """Loads the models and compiles the step. `state` resumes from a checkpoint.

    With `other_tasks`, `select` decides whose `teacher`, `tables` and `compiled` step it has.
    `teacher` is None where the state has its weights. Rewards come from `graders`, by task.
    """

    def __init__(
        self,
        setup: Setup,
        state: optimizer.TrainState | None = None,
        other_tasks: Sequence[Setup] = (),
        graders: Mapping[str, GraderPool] | None = None,
    ) -> None:
        use_persistent_cache()
        _log.info("Loading the models.")
        self._teachers = Teachers([setup, *other_tasks])
        self.state, self._graders = _whole_state(setup, state), graders or {}
        self._written: Written | None = None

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
            tables = sharding.replicate(setup.pair.tables, setup.mesh)
            self._by_task[setup.name] = tables, self._compile(tables)
        self.tables, self.compiled = self._by_task[setup.name]

    @property
    def teaching(self) -> Decoder | None:
        """The selected task's teacher as it is now, wherever its weights are held."""
        return roles.teacher(self.state, self.teacher, self._setup.settings)

    def _compile(self, tables: TokenTables) -> Any:
        setup, models = self._setup, Models(self.state, self.teacher, tables)
        if setup.environment:
            return AgentStep(setup, *models)
        if writing.needs_host(setup.settings):
            return WriterStep(setup, models, self.inputs(1), self._graders.get(setup.name))
        if setup.pair.aligner:
            return SplitStep(setup, setup.pair.aligner, *models, self.inputs(1))
        student = setup.pair.student.architecture
        step = program.jit_step(setup.settings, student, setup.mesh, setup.dtype)
        return compile_checked(setup, step, *models, self.inputs(1))

    def inputs(self, step: int) -> program.StepInputs:
        settings, prompts = self._setup.settings, self._setup.prompts
        batch = prompts.batch(prompts.for_step(step - self._other_steps))
        values = (batch, np.int32(settings.seed), np.int32(step), np.float32(self.rate(step)))
        return program.StepInputs(*sharding.replicate(values, self._setup.mesh))

    def rate(self, step: int) -> float:
        settings = self._setup.settings
        return optimizer.learning_rate(settings.optimizer, step, settings.steps)

    def start_step(self, step: int) -> program.StepOutputs:
        """Returns before the updates end. Reading the outputs, or the state, waits for them."""
        models, inputs = Models(self.state, self.teacher, self.tables), self.inputs(step)
        if not isinstance(self.compiled, WriterStep):
            self.state, outputs = self.compiled(*models, inputs)
            return outputs
        task_step = step - self._other_steps
        examples = self._setup.prompts.for_step(task_step)
        self._written = self.compiled.write(models, inputs, examples, task_step)
        self.state, outputs = self.compiled.learn(models, inputs, self._written)
        return outputs

    def run_step(self, step: int) -> Finished:
        return hosts.interruptible(self._run_step, step)

    def _run_step(self, step: int) -> Finished:
        if self._setup.environment:
            return self._play_and_learn(step)
        self._written = None
        outputs, written = jax.device_get(self.start_step(step)), self._written
        skipped = int(self.state.skipped_updates)
        if written:
            return Finished(outputs, skipped, written.examples, None, written, written.rewards_PG)
        return Finished(outputs, skipped, self._setup.prompts.for_step(step - self._other_steps))

    def _play_and_learn(self, step: int) -> Finished:
        played = self.compiled.play(self.state.student, self.tables, step, step - self._other_steps)
        rewards_PG, by_move = self.compiled.rewards(played), np.empty(0)
        if rewards_PG is not None:
            turns = [len(episode.moves) for episode in played.episodes]
            by_move = advantages.of_groups(rewards_PG).repeat(turns)
        self.state, outputs = self.compiled.learn(
            self.state, self.teacher, self.tables, played.moves, step, self.rate(step), by_move
        )
        outputs = outputs._replace(decoded=played.decoded)
        examples = [move.example for move in played.moves]
        skipped = int(self.state.skipped_updates)
        return Finished(outputs, skipped, examples, played, rewards_PG=rewards_PG)

    def close(self) -> None:
        """Frees device memory even if a notebook's traceback still refers to this object."""
        for _, compiled in self._by_task.values():
            if isinstance(compiled, AgentStep):
                compiled.close()
        self._teachers.close()
        weights.free(self.state)


def _whole_state(setup: Setup, restored: optimizer.TrainState | None) -> optimizer.TrainState:
    """A checkpoint of adapters comes without their base, which is read from the model again."""
    settings, member, mesh = setup.settings, setup.pair.student, setup.mesh
    if restored and not settings.lora.rank:
        return restored
    base = importing.load(member.source, member.architecture, mesh, frozen=settings.lora.rank > 0)
    if restored:
        student = lora.with_trainable(lora.attach(base, settings.lora), restored.student)
        return restored._replace(student=student)
    student = lora.start(base, settings.lora, mesh, settings.seed)
    return optimizer.initial_state(student, mesh, settings)

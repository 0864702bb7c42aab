"""The compiled step, and the arrays that it works on."""

import logging
import time
from typing import Any

import jax
import numpy as np

from opd_jax import hosts
from opd_jax.models import importing
from opd_jax.step import optimizer, program
from opd_jax.training.compiling import SplitStep, compile_checked, replicate, use_persistent_cache
from opd_jax.training.preparation import Setup

_log = logging.getLogger(__name__)


class Trainer:
    """Loads both models and compiles the step. `state` resumes from a checkpoint."""

    def __init__(self, setup: Setup, state: optimizer.TrainState | None = None) -> None:
        use_persistent_cache()
        self._setup = setup
        student, teacher, mesh = setup.pair.student, setup.pair.teacher, setup.mesh
        _log.info("Loading the models.")
        self.teacher = importing.load(
            teacher.source, teacher.architecture, mesh, setup.dtype, frozen=True
        )
        self.state = state or optimizer.initial_state(
            importing.load(student.source, student.architecture, mesh), mesh
        )
        self.tables = replicate(setup.pair.tables, mesh)

        _log.info("Compiling the step.")
        started = time.perf_counter()
        arguments = (self.state, self.teacher, self.tables, self.inputs(1))
        self.compiled: Any
        if setup.pair.aligner:
            self.compiled = SplitStep(setup, setup.pair.aligner, *arguments)
        else:
            step = program.jit_step(setup.settings, student.architecture, mesh, setup.dtype)
            self.compiled = compile_checked(setup, step, *arguments)
        self.compile_seconds = time.perf_counter() - started

    def inputs(self, step: int) -> program.StepInputs:
        settings, prompts = self._setup.settings, self._setup.prompts
        rate = optimizer.learning_rate(settings.optimizer, step, settings.steps)
        batch = prompts.batch(prompts.for_step(step))
        values = (batch, np.int32(settings.seed), np.int32(step), np.float32(rate))
        return program.StepInputs(*replicate(values, self._setup.mesh))

    def start_step(self, step: int) -> program.StepOutputs:
        """Returns before the updates end. Reading the outputs, or the state, waits for them."""
        self.state, outputs = self.compiled(
            self.state, self.teacher, self.tables, self.inputs(step)
        )
        return outputs

    def run_step(self, step: int) -> tuple[program.StepOutputs, int]:
        """The outputs on the host, and how many updates the run has skipped."""

        def run() -> tuple[program.StepOutputs, int]:
            outputs, skipped = jax.device_get((self.start_step(step), self.state.skipped_updates))
            return outputs, int(skipped)

        return hosts.interruptible(run)

    def close(self) -> None:
        """Frees device memory even if a notebook's traceback still refers to this object."""
        for array in jax.tree.leaves((self.state, self.teacher)):
            if not array.is_deleted():
                array.delete()

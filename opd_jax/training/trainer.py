"""A run's checked inputs, and the compiled step with the arrays that it works on."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import importing
from opd_jax.planning import memory
from opd_jax.step import optimizer, precision, program
from opd_jax.tasks import sources
from opd_jax.tasks.prompt_set import PromptSet
from opd_jax.training.pair import Pair, open_pair

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    settings: schema.Settings
    mesh: Mesh
    dtype: jnp.dtype
    pair: Pair
    prompts: PromptSet


def set_up(settings: schema.Settings, revisions: Mapping[str, str]) -> Setup:
    """Everything that can be checked without the weights."""
    _use_persistent_cache()
    devices = jax.devices()
    mesh = sharding.make_mesh(settings.mesh, devices)
    memory.require_fit(settings, devices)
    problems = sources.load(settings.data)
    pair = open_pair(settings, revisions)
    prompts = PromptSet(problems, pair.student.chat, pair.teacher.chat, settings)
    for member, longest in zip((pair.student, pair.teacher), prompts.longest, strict=True):
        if longest + settings.rollout.max_new_tokens > member.architecture.context:
            _log.warning(
                "The longest prompt (%d tokens) and rollout.max_new_tokens exceed the %s's context "
                "of %d tokens. It is unreliable past that: lower rollout.max_new_tokens.",
                longest,
                member.chat.role,
                member.architecture.context,
            )
    return Setup(
        settings, mesh, precision.compute_dtype(settings.precision, devices[0]), pair, prompts
    )


def _use_persistent_cache() -> None:
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(caches / "opd_jax" / "compiled"))


class Trainer:
    """Loads both models and compiles the step. `state` resumes from a checkpoint."""

    def __init__(self, setup: Setup, state: optimizer.TrainState | None = None) -> None:
        self._setup = setup
        student, teacher, mesh = setup.pair.student, setup.pair.teacher, setup.mesh
        self.teacher = importing.load(
            teacher.source, teacher.architecture, mesh, setup.dtype, frozen=True
        )
        self.state = state or optimizer.initial_state(
            importing.load(student.source, student.architecture, mesh), mesh
        )
        self.tables = jax.device_put(setup.pair.tables, sharding.replicated(mesh))

        _log.info("Compiling the step.")
        started = time.perf_counter()
        step = program.jit_step(setup.settings, student.architecture, mesh, setup.dtype)
        with jax.set_mesh(mesh):
            lowered = step.lower(self.state, self.teacher, self.tables, self.inputs(1))
        self.compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - started

    def inputs(self, step: int) -> program.StepInputs:
        settings, prompts = self._setup.settings, self._setup.prompts
        rate = optimizer.learning_rate(settings.optimizer, step, settings.steps)
        batch = prompts.batch(prompts.for_step(step))
        values = (batch, np.int32(settings.seed), np.int32(step), np.float32(rate))
        return program.StepInputs(*jax.device_put(values, sharding.replicated(self._setup.mesh)))

    def start_step(self, step: int) -> program.StepOutputs:
        """Returns at once. Reading the outputs, or the state, waits for the device."""
        self.state, outputs = self.compiled(
            self.state, self.teacher, self.tables, self.inputs(step)
        )
        return outputs

    def close(self) -> None:
        """Frees device memory even if a notebook's traceback still refers to this object."""
        for array in jax.tree.leaves((self.state, self.teacher)):
            array.delete()

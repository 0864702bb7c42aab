"""Compiles the step: as one program, or as two where the host has work between them."""

import ctypes
import logging
import os
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from opd_jax import hosts, sharding, storage
from opd_jax.objectives import recipe
from opd_jax.planning import memory
from opd_jax.setup.task import Setup
from opd_jax.step import program, roles, writing
from opd_jax.step.optimizer import TrainState
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.text.masks import TokenTables

_log = logging.getLogger(__name__)


def use_persistent_cache() -> None:
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only process 0 finds its programs there, and a CPU program that was loaded can order its
        # collectives differently from one that was just compiled, which aborts the job.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif (chosen := jax.config.jax_compilation_cache_dir) is not None:  # type: ignore[attr-defined]
        storage.locate(chosen)  # For a bucket, this sets up the client that JAX will use.
    elif jax.process_count() == 1 or jax.default_backend() == "tpu":
        # GPU hosts tune their kernels together, and would wait for one that had the program cached.
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        compilation_cache.set_cache_dir(str(caches / "opd_jax" / "compiled"))
        compilation_cache.reset_cache()  # An earlier compilation may have settled on no cache.


def compile_checked(setup: Setup, jitted: Any, *arguments: Any) -> Any:
    with jax.set_mesh(setup.mesh):
        lowered = jitted.lower(*arguments)
    compiled = hosts.interruptible(lowered.compile)
    _return_freed_memory()
    if setup.settings.mesh.check_memory:
        memory.require_program_fits(compiled, jax.devices())
    return compiled


def _return_freed_memory() -> None:
    """glibc keeps what the compiler's threads have freed, most of a gigabyte, from the step."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class ByShape:
    """A jitted function, compiled and checked once for each shape of its arguments."""

    def __init__(self, setup: Setup, jitted: Any) -> None:
        self._setup, self._jitted = setup, jitted
        self._compiled: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled and _shapes(arguments) not in self._compiled:
            _log.info("Compiling again, for prompts or responses of another length.")
        return self.prepare(*arguments)(*arguments)

    def prepare(self, *arguments: Any) -> Any:
        if (shapes := _shapes(arguments)) not in self._compiled:
            self._compiled[shapes] = compile_checked(self._setup, self._jitted, *arguments)
        return self._compiled[shapes]


def _shapes(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(np.shape, leaves)


class Learner:
    """`program.learn` for a rollout on the host, which it aligns if the tokenizers differ."""

    def __init__(self, setup: Setup, aligner: ByteAligner | None = None) -> None:
        settings, student = setup.settings, setup.pair.student.architecture
        is_scored = recipe.from_settings(settings.objective).needs_teacher
        self._mesh, self._aligner = setup.mesh, is_scored and (aligner or setup.pair.aligner)
        learn = program.jit_step(settings, student, setup.mesh, setup.dtype, program.learn)
        self._learn = ByShape(setup, learn)

    def __call__(self, *arguments: Any) -> tuple[TrainState, program.StepOutputs]:
        """Takes the state, the teacher, the tables, the inputs and the rollout."""
        return self._learn(*self._aligned(*arguments))

    def prepare(self, *arguments: Any) -> None:
        """Empty responses have the shortest alignment, which is the one that most steps use."""
        self._learn.prepare(*self._aligned(*arguments))

    def _aligned(self, *arguments: Any) -> tuple[Any, ...]:
        *others, rollout = arguments
        alignment = self._aligner(rollout.ids_PGT, rollout.lengths_PG) if self._aligner else None
        return *others, *sharding.replicate((rollout, alignment), self._mesh)


class SplitStep:
    """Called like the compiled `train_step`. It samples, aligns on the host, and learns."""

    def __init__(
        self,
        setup: Setup,
        aligner: ByteAligner,
        state: TrainState,
        teacher: roles.Frozen,
        tables: TokenTables,
        inputs: program.StepInputs,
    ) -> None:
        jitted = writing.jit_student(setup.settings, setup.mesh, setup.dtype)
        self._write = compile_checked(setup, jitted, state.student, tables, inputs)
        self._learn = Learner(setup, aligner)
        empty = writing.empty_rollout(setup.settings, "student")
        self._learn.prepare(state, teacher, tables, inputs, empty)

    def __call__(
        self,
        state: TrainState,
        teacher: roles.Frozen,
        tables: TokenTables,
        inputs: program.StepInputs,
    ) -> tuple[TrainState, program.StepOutputs]:
        rollout, counts = jax.device_get(self._write(state.student, tables, inputs))
        state, outputs = self._learn(state, teacher, tables, inputs, rollout)
        return state, outputs._replace(decoded=counts)

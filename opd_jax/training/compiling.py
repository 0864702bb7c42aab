"""Compiles the step: as one program, or as two where the host has to retokenise between them."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from opd_jax import hosts, sharding, storage
from opd_jax.models.decoder import Decoder
from opd_jax.planning import memory
from opd_jax.step import program
from opd_jax.step.optimizer import TrainState
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.text.masks import TokenTables
from opd_jax.training.preparation import Setup
from opd_jax.types import Rollout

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
    if setup.settings.mesh.check_memory:
        memory.require_program_fits(compiled, jax.devices())
    return compiled


def replicate(tree: Any, mesh: Mesh) -> Any:
    """For values that every host has. `device_put` would compare them, with a collective each."""
    place = sharding.replicated(mesh)
    if not mesh.is_multi_process:
        return jax.device_put(tree, place)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_callback(
            np.shape(leaf), place, lambda _: np.asarray(leaf)
        ),
        tree,
    )


class SplitStep:
    """Called like the compiled `train_step`. It samples, aligns on the host, and learns."""

    def __init__(
        self,
        setup: Setup,
        aligner: ByteAligner,
        state: TrainState,
        teacher: Decoder,
        tables: TokenTables,
        inputs: program.StepInputs,
    ) -> None:
        settings, mesh, dtype = setup.settings, setup.mesh, setup.dtype
        self._setup, self._aligner = setup, aligner
        write = functools.partial(program.write_responses, settings=settings, dtype=dtype)
        jitted = program.jit_replicated(write, mesh)
        self._write = compile_checked(setup, jitted, state.student, tables, inputs)
        student = setup.pair.student.architecture
        self._learn = program.jit_step(settings, student, mesh, dtype, program.learn)
        # By the length to which the teacher's tokens are padded.
        self._compiled: dict[int, Any] = {}
        # Empty responses have the shortest padding, which is the one that most steps use.
        empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._write.out_info)
        self._prepare(state, teacher, tables, inputs, rollout=empty)

    def __call__(
        self, state: TrainState, teacher: Decoder, tables: TokenTables, inputs: program.StepInputs
    ) -> tuple[TrainState, program.StepOutputs]:
        rollout = jax.device_get(self._write(state.student, tables, inputs))
        learn, arguments = self._prepare(state, teacher, tables, inputs, rollout=rollout)
        return learn(*arguments)

    def _prepare(self, *arguments: Any, rollout: Rollout) -> tuple[Any, tuple[Any, ...]]:
        alignment = self._aligner(np.asarray(rollout.ids_PGT), np.asarray(rollout.lengths_PG))
        arguments += replicate((rollout, alignment), self._setup.mesh)
        length = alignment.teacher_ids_U.shape[-1]
        if length not in self._compiled:
            if self._compiled:
                _log.info("Compiling again, for responses of %d teacher tokens.", length)
            self._compiled[length] = compile_checked(self._setup, self._learn, *arguments)
        return self._compiled[length], arguments

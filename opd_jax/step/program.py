"""Rollout, scoring and updates as one jitted program."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.rollout import sampler
from opd_jax.step import optimizer, precision, score, update
from opd_jax.step.optimizer import TrainState
from opd_jax.text import masks
from opd_jax.types import PromptPair, Rollout


class StepInputs(NamedTuple):
    """What changes from step to step. As arguments, a new seed or rate compiles nothing."""

    prompts: PromptPair
    seed: jax.Array
    step: jax.Array
    learning_rate: jax.Array


class StepOutputs(NamedTuple):
    rollout: Rollout
    loss_mask_PGT: jax.Array
    teacher_logprobs_PGT: jax.Array
    updates: update.UpdateReport


def step_key(seed: jax.Array, step: jax.Array | int) -> jax.Array:
    """Training steps count from 1, which leaves step 0's randomness to evaluation."""
    return jax.random.fold_in(jax.random.key(seed), step)


def train_step(
    state: TrainState,
    teacher: Decoder,
    tables: masks.TokenTables,
    inputs: StepInputs,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[TrainState, StepOutputs]:
    prompts, key = inputs.prompts, step_key(inputs.seed, inputs.step)
    with precision.exact_matmuls(dtype):
        rollout = sampler.sample(
            state.student, prompts.student, key, tables, settings.rollout, dtype
        )
        # The barriers keep each phase from starting early, so the phases share their memory.
        rollout, prompts = jax.lax.optimization_barrier((rollout, prompts))
        targets = score.score(teacher, prompts.teacher, rollout.ids_PGT, tables, settings, dtype)
        targets, prompts = jax.lax.optimization_barrier((targets, prompts))
        loss_mask_PGT = masks.loss_mask(tables, rollout.ids_PGT, rollout.lengths_PG)
        state, report = update.update(
            state,
            prompts.student,
            rollout,
            loss_mask_PGT,
            targets,
            tables,
            inputs.learning_rate,
            settings,
            dtype,
        )
    return state, StepOutputs(rollout, loss_mask_PGT, targets.sampled_logprobs_T, report)


def jit_step(settings: schema.Settings, student: Architecture, mesh: Mesh, dtype: jnp.dtype) -> Any:
    """`train_step` with the state donated. Call or lower it under `jax.set_mesh(mesh)`."""
    state_shardings = jax.tree.map(lambda x: x.sharding, optimizer.abstract_state(student, mesh))
    return jax.jit(
        functools.partial(train_step, settings=settings, dtype=dtype),
        donate_argnums=0,
        out_shardings=(state_shardings, sharding.replicated(mesh)),
        compiler_options=compiler_options(mesh),
    )


def compiler_options(mesh: Mesh) -> dict[str, str]:
    if mesh.devices.flat[0].platform != "cpu":
        return {}
    # By default a CPU starts every operation as early as it can, which doubles the scratch memory.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

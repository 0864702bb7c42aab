"""The compiler's account of an update's scratch memory on `long`, at any size of vocabulary."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import weights
from opd_jax.objectives import recipe
from opd_jax.setup.task import Setup
from opd_jax.step import optimizer
from opd_jax.step import learn
from opd_jax.step import score
from opd_jax.step import update
from opd_jax.text import masks


def scratch_bytes(setup: Setup, vocabulary: int) -> int:
    """All but the weights, one copy of their gradients and the optimiser's state."""
    settings, mesh = setup.settings, setup.mesh
    student, teacher = (
        dataclasses.replace(member.architecture, vocabulary=vocabulary)
        for member in (setup.pair.student, setup.pair.teacher)
    )
    state, frozen = optimizer.abstract_state(student, mesh), weights.abstract(teacher, mesh)
    tables = masks.build_tables([b"x"] * vocabulary, [0], schema.Mask())
    prompts = setup.prompts.batch(setup.prompts.for_step(1))
    inputs = learn.StepInputs(prompts, np.int32(0), np.int32(1), np.float32(0))
    write, targets_of, step = (
        functools.partial(phase, settings=settings, dtype=setup.dtype)
        for phase in (learn.write_responses, score.score, update.update)
    )
    with jax.set_mesh(mesh):
        rollout = jax.eval_shape(write, state.student, tables, inputs).rollout
        targets = update.Unscored(frozen, prompts.teacher)
        if not recipe.from_settings(settings.objective).needs_both_heads:
            targets = jax.eval_shape(targets_of, frozen, prompts.teacher, rollout.ids_PGT, tables)
        mask = jax.ShapeDtypeStruct(rollout.ids_PGT.shape, jnp.bool_)
        arguments = state, prompts.student, rollout, mask, targets, tables, inputs.learning_rate
        jitted = jax.jit(step, donate_argnums=0, out_shardings=sharding.replicated(mesh))
        compiled = jitted.lower(*arguments).compile(learn.compiler_options(mesh))
    gradients = sum(4 * weight.size for weight in jax.tree.leaves(state.student))
    return compiled.memory_analysis().temp_size_in_bytes - gradients

"""The student's state, and AdamW with clipping, a schedule and skipped updates."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import lora, weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder


class TrainState(NamedTuple):
    """All that changes. Randomness and data order follow from the seed and the step."""

    student: Decoder
    # Of the trainable weights, like `average`.
    adam: optax.ScaleByAdamState
    skipped_updates: jax.Array
    # For `teacher.weights=ema`.
    average: lora.Trainable = None

    def without_base(self) -> "TrainState":
        """What a checkpoint holds: of a student with adapters, only those."""
        return self._replace(student=lora.trainable(self.student))


def abstract_state(
    architecture: Architecture, mesh: Mesh, settings: schema.Settings | None = None
) -> TrainState:
    settings = settings or schema.Settings()
    # A frozen base stays as it is stored, which as a rule is in 16 bits.
    base = weights.abstract(architecture, mesh, jnp.bfloat16 if settings.lora.rank else jnp.float32)
    student = lora.attach(base, settings.lora, mesh)
    trained = lora.trainable(student)
    counter: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding.replicated(mesh))
    average = trained if settings.teacher.weights == "ema" else None
    return TrainState(student, optax.ScaleByAdamState(counter, trained, trained), counter, average)


def initial_state(
    student: Decoder, mesh: Mesh, settings: schema.Settings | None = None
) -> TrainState:
    """`student` has its adapters, if `settings` ask for any."""
    shapes = abstract_state(student.architecture, mesh, settings)
    adam, skipped_updates = jax.tree.map(
        lambda shape: jnp.zeros(shape.shape, shape.dtype, device=shape.sharding),
        (shapes.adam, shapes.skipped_updates),
    )
    average = None if shapes.average is None else jax.tree.map(jnp.copy, lora.trainable(student))
    return TrainState(student, adam, skipped_updates, average)


def averaged(state: TrainState, decay: float) -> TrainState:
    """Moves the average toward the student. Once a step, so a rollout has one teacher."""
    if state.average is None:
        return state
    average = jax.tree.map(
        lambda old, new: old + (1 - decay) * (new - old),
        state.average,
        lora.trainable(state.student),
    )
    return state._replace(average=average)


def learning_rate(settings: schema.Optimizer, step: int, steps: int) -> float:
    """The rate of all updates of `step`, counted from 1. It is never 0, so no step is wasted."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return settings.learning_rate * factors[settings.schedule]


@jax.named_scope("optimizer")
def apply_gradients(
    state: TrainState,
    gradients: lora.Trainable,
    *,
    norm: jax.Array,
    usable: jax.Array,
    rate: jax.Array,
    settings: schema.Optimizer,
) -> TrainState:
    """One AdamW update, or none at all unless `usable`. `norm` is the gradients' global norm."""
    if settings.clip_norm:
        gradients = optax.tree.scale(jnp.minimum(1, settings.clip_norm / norm), gradients)
    _, moments = optax.scale_by_adam(settings.beta1, settings.beta2).update(gradients, state.adam)
    moments = optax.tree.where(usable, moments, state.adam)
    # The weights move by the stored moments. With optax's own direction, XLA would derive it from
    # the old moments again, and copy them to do so.
    moments = jax.lax.optimization_barrier(moments)

    def moved(weight: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        direction = mean / (jnp.sqrt(square) + settings.epsilon) + settings.weight_decay * weight
        return jnp.where(usable, weight - rate * direction, weight)

    trained = jax.tree.map(
        moved,
        lora.trainable(state.student),
        optax.tree.bias_correction(moments.mu, settings.beta1, moments.count),
        optax.tree.bias_correction(moments.nu, settings.beta2, moments.count),
    )
    student = lora.with_trainable(state.student, trained)
    return TrainState(student, moments, state.skipped_updates + ~usable, state.average)

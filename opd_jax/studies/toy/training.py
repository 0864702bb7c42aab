"""Trains each teacher by REINFORCE, and distils one student from both.

Distillation uses the discounted estimator of the reverse KL's gradient (Eq. 3).
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from opd_jax.objectives.weighting import discounted_sums
from opd_jax.studies.toy.policy import (
    Policy,
    Walks,
    final_distances,
    initial_policy,
    log_densities,
    sample_walks,
)
from opd_jax.studies.toy.settings import TASKS, Settings

# (key, policy, iteration) to the gradient and a number to record.
_Estimate = Callable[[jax.Array, Policy, jax.Array], tuple[Policy, jax.Array]]


def microbatch_gradients(
    student: Policy, teacher: Policy, walks: Walks, gamma: float | jax.Array, settings: Settings
) -> Policy:
    """Returns each micro-batch's mean over walks of `sum_t (sum_{u>=t} gamma^(u-t) r_u) s_t`.

    `r` is the log-ratio of student to teacher, and `s` the student's score. There is no baseline.
    """

    def surrogate(student: Policy, microbatch: Walks) -> jax.Array:
        student_NT = log_densities(student, microbatch, settings)
        ratios_NT = jax.lax.stop_gradient(student_NT) - log_densities(teacher, microbatch, settings)
        return (discounted_sums(ratios_NT, gamma) * student_NT).sum(axis=1).mean()

    microbatches = jax.tree.map(
        lambda rows: rows.reshape(-1, settings.microbatch, *rows.shape[1:]), walks
    )
    return jax.vmap(jax.grad(surrogate), in_axes=(None, 0))(student, microbatches)


def output_variance(gradients: Policy) -> jax.Array:
    """Returns the variance across micro-batches, summed over the output layer's parameters."""
    weight, bias = gradients.output
    return jnp.var(weight, axis=0, ddof=1).sum() + jnp.var(bias, axis=0, ddof=1).sum()


def _descend(
    key: jax.Array, policy: Policy, estimate: _Estimate, iterations: int, settings: Settings
) -> tuple[Policy, jax.Array]:
    adam = optax.adam(settings.learning_rate)
    State = tuple[Policy, optax.OptState]

    def update(state: State, iteration: jax.Array) -> tuple[State, jax.Array]:
        policy, moments = state
        gradient, record = estimate(jax.random.fold_in(key, iteration), policy, iteration)
        change, moments = adam.update(gradient, moments)
        return (optax.apply_updates(policy, change), moments), record

    (policy, _), records = jax.lax.scan(update, (policy, adam.init(policy)), jnp.arange(iterations))
    return policy, records


@functools.partial(jax.jit, static_argnames="settings")
def train_teacher(key: jax.Array, task: int, settings: Settings) -> Policy:
    """The only reward is minus the distance from the target after the last move."""

    def estimate(key: jax.Array, teacher: Policy, _: jax.Array) -> tuple[Policy, jax.Array]:
        walks = sample_walks(key, teacher, task, settings.batch, settings)
        distances_N = final_distances(walks, task)
        advantages_N = (distances_N.mean() - distances_N) / (distances_N.std() + 1e-6)

        def surrogate(teacher: Policy) -> jax.Array:
            return -(advantages_N * log_densities(teacher, walks, settings).sum(axis=1)).mean()

        return jax.grad(surrogate)(teacher), distances_N.mean()

    weights_key, walks_key = jax.random.split(key)
    untrained = initial_policy(weights_key, settings)
    return _descend(walks_key, untrained, estimate, settings.teacher_iterations, settings)[0]


@functools.partial(jax.jit, static_argnames="settings")
def distil(
    key: jax.Array, student: Policy, teachers: tuple[Policy, ...], gamma: float, settings: Settings
) -> tuple[Policy, jax.Array]:
    """Returns the trained student, and the variance of its gradient at every iteration."""

    def estimate(key: jax.Array, student: Policy, iteration: jax.Array) -> tuple[Policy, jax.Array]:
        task = iteration % len(TASKS)
        teacher = jax.tree.map(lambda *weights: jnp.stack(weights)[task], *teachers)
        walks = sample_walks(key, student, task, settings.batch, settings)
        gradients = microbatch_gradients(student, teacher, walks, gamma, settings)
        gradient = jax.tree.map(lambda rows: rows.mean(axis=0), gradients)
        return gradient, output_variance(gradients)

    return _descend(key, student, estimate, settings.iterations, settings)

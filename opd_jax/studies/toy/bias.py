"""Measures what a discount below 1 costs: its mean gradient is not the sequence-level one.

Axes: S seeds, K tasks, G gammas, M micro-batches, P parameters.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.studies.toy import study, training
from opd_jax.studies.toy.policy import Policy, sample_walks
from opd_jax.studies.toy.settings import Settings


class Errors(NamedTuple):
    """These are errors of the output layer's gradient.

    The unbiased one is that of gamma = 1, on the same walks.
    """

    # The distance between the two means, over the length of the unbiased one.
    bias: np.ndarray
    # Between the two means, in degrees. Adam ignores a gradient's scale, but not its direction.
    angle: np.ndarray
    # The root of a batch's summed variance, over the length of its own mean.
    noise: np.ndarray


def measure(settings: Settings) -> Errors:
    """Returns errors of shape [S, K, G] for the untrained student, which favours no gamma."""
    by_seed = []
    for seed in settings.seeds:
        teachers, student, _, key = study.start(seed, settings)
        by_task = []
        for task, teacher in enumerate(teachers):
            gradients = _gradients(jax.random.fold_in(key, task), student, teacher, task, settings)
            gradients_GMP = np.asarray(gradients, np.float64)
            by_task.append(compare(gradients_GMP[:-1], gradients_GMP[-1], settings))
        by_seed.append(by_task)
    return Errors(*np.moveaxis(np.array(by_seed), 2, 0))


def compare(gradients_GMP: np.ndarray, unbiased_MP: np.ndarray, settings: Settings) -> Errors:
    means_GP, unbiased_P = gradients_GMP.mean(axis=1), unbiased_MP.mean(axis=0)
    lengths_G, length = np.linalg.norm(means_GP, axis=1), np.linalg.norm(unbiased_P)
    cosines_G = np.clip(means_GP @ unbiased_P / (lengths_G * length), -1, 1)
    variances_G = gradients_GMP.var(axis=1, ddof=1).sum(axis=1)
    return Errors(
        np.linalg.norm(means_GP - unbiased_P, axis=1) / length,
        np.degrees(np.arccos(cosines_G)),
        np.sqrt(variances_G * settings.microbatch / settings.batch) / lengths_G,
    )


@functools.partial(jax.jit, static_argnames="settings")
def _gradients(
    key: jax.Array, student: Policy, teacher: Policy, task: int, settings: Settings
) -> jax.Array:
    """Returns [G + 1, M, P]. The last is for gamma = 1, which the settings need not have."""
    walks = sample_walks(key, student, task, settings.measured_walks, settings)

    def flat(gamma: jax.Array) -> jax.Array:
        output = training.microbatch_gradients(student, teacher, walks, gamma, settings).output
        return jnp.concatenate([output.weight.reshape(len(output.bias), -1), output.bias], axis=1)

    return jax.vmap(flat)(jnp.array([*settings.gammas, 1.0]))

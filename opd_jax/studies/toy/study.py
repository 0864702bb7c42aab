"""Runs the whole experiment, and measures each policy on fresh walks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.studies.toy import training
from opd_jax.studies.toy.policy import (
    Policy,
    Walks,
    final_distances,
    initial_policy,
    next_move,
    sample_walks,
)
from opd_jax.studies.toy.settings import TASKS, Settings

POSITION_EDGES = np.linspace(-6, 6, 97)
# The paper's worst case: with bounded rewards and scores, the variance is O(T ** exponent).
BOUND_EXPONENTS = {0.0: 2, 1.0: 4}


class Behaviour(NamedTuple):
    distance: jax.Array  # From the target, after the last move.
    kl: jax.Array  # To the teacher, for one step.
    visits_TX: jax.Array  # The share of walks in each bin of POSITION_EDGES, after each move.


class Noise(NamedTuple):
    variances: jax.Array  # One for each gamma of BOUND_EXPONENTS, on the same walks.
    kl: jax.Array


def _mean_kl(policy: Policy, teacher: Policy, walks: Walks, settings: Settings) -> jax.Array:
    states = walks.states_NT3
    return next_move(policy, states, settings).kl_to(next_move(teacher, states, settings)).mean()


@functools.partial(jax.jit, static_argnames="settings")
def behaviour(
    key: jax.Array, policy: Policy, teacher: Policy, task: int, settings: Settings
) -> Behaviour:
    walks = sample_walks(key, policy, task, settings.measured_walks, settings)
    counts_TX, _ = jax.vmap(jnp.histogram, in_axes=(1, None))(walks.positions_NT, POSITION_EDGES)
    return Behaviour(
        final_distances(walks, task).mean(),
        _mean_kl(policy, teacher, walks, settings),
        counts_TX / settings.measured_walks,
    )


@functools.partial(jax.jit, static_argnames="settings")
def noise(key: jax.Array, student: Policy, teacher: Policy, task: int, settings: Settings) -> Noise:
    walks = sample_walks(key, student, task, settings.measured_walks, settings)

    def variance(gamma: jax.Array) -> jax.Array:
        gradients = training.microbatch_gradients(student, teacher, walks, gamma, settings)
        return training.output_variance(gradients)

    variances = jax.vmap(variance)(jnp.array(list(BOUND_EXPONENTS)))
    return Noise(variances, _mean_kl(student, teacher, walks, settings))


def log_log_slope(horizons: Sequence[int], variances: np.ndarray) -> float:
    """Returns the least-squares exponent of `variance = c * horizon ** exponent`."""
    centred = np.log(horizons) - np.log(horizons).mean()
    return float(centred @ np.log(variances) / (centred @ centred))


class Results(NamedTuple):
    """The axes are S seeds, G gammas, I iterations, K tasks and H horizons."""

    teachers_SK: Behaviour
    students_SGK: Behaviour
    variances_SGI: np.ndarray
    untrained_SHK: Noise


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves, dtype=np.float64), *trees)


class Start(NamedTuple):
    """This is what a seed decides before any distillation."""

    teachers: tuple[Policy, ...]
    untrained: Policy
    walks_key: jax.Array
    measuring_key: jax.Array


def start(seed: int, settings: Settings) -> Start:
    teacher_key, weights_key, walks_key, measuring_key = jax.random.split(jax.random.key(seed), 4)
    teachers = tuple(
        training.train_teacher(jax.random.fold_in(teacher_key, task), task, settings)
        for task in range(len(TASKS))
    )
    return Start(teachers, initial_policy(weights_key, settings), walks_key, measuring_key)


def _run_seed(seed: int, settings: Settings) -> Results:
    teachers, untrained, walks_key, measuring_key = start(seed, settings)
    tasks = range(len(TASKS))

    def on_tasks(measure: Callable[..., Any], policies: Sequence[Policy], using: Settings) -> Any:
        keys = jax.random.split(measuring_key, len(tasks))
        return _stack(
            [measure(keys[task], policies[task], teachers[task], task, using) for task in tasks]
        )

    # Every gamma gets the same start and the same noise, so nothing else separates the students.
    students, variances = [], []
    for gamma in settings.gammas:
        student, variances_I = training.distil(walks_key, untrained, teachers, gamma, settings)
        students.append(on_tasks(behaviour, [student] * len(tasks), settings))
        variances.append(variances_I)

    # The untrained student favours no gamma and no horizon.
    stretched = [dataclasses.replace(settings, horizon=horizon) for horizon in settings.horizons]
    noises = [on_tasks(noise, [untrained] * len(tasks), each) for each in stretched]
    return Results(
        on_tasks(behaviour, teachers, settings),
        _stack(students),
        _stack(variances),
        _stack(noises),
    )


def run(settings: Settings, announce: Callable[[str], None]) -> Results:
    by_seed = []
    for number, seed in enumerate(settings.seeds, 1):
        announce(f"Seed {seed} ({number} of {len(settings.seeds)})")
        by_seed.append(_run_seed(seed, settings))
    return _stack(by_seed)

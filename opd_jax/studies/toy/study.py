"""The whole experiment, from the settings to arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opd_jax.studies.toy import measurement, training
from opd_jax.studies.toy.policy import Policy, initial_policy
from opd_jax.studies.toy.settings import TASKS, Settings


class Results(NamedTuple):
    """Axes: S seeds, G gammas, I iterations, K tasks, H horizons."""

    teachers_SK: measurement.Behaviour
    students_SGK: measurement.Behaviour
    variances_SGI: np.ndarray
    untrained_SHK: measurement.Noise


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves, dtype=np.float64), *trees)


class Start(NamedTuple):
    """What a seed decides before any distillation."""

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
        students.append(on_tasks(measurement.behaviour, [student] * len(tasks), settings))
        variances.append(variances_I)

    # The untrained student favours no gamma and no horizon.
    stretched = [dataclasses.replace(settings, horizon=horizon) for horizon in settings.horizons]
    noise = [on_tasks(measurement.noise, [untrained] * len(tasks), each) for each in stretched]
    return Results(
        on_tasks(measurement.behaviour, teachers, settings),
        _stack(students),
        _stack(variances),
        _stack(noise),
    )


def run(settings: Settings, announce: Callable[[str], None]) -> Results:
    by_seed = []
    for number, seed in enumerate(settings.seeds, 1):
        announce(f"Seed {seed} ({number} of {len(settings.seeds)})")
        by_seed.append(_run_seed(seed, settings))
    return _stack(by_seed)

"""The compiler gives the scratch memory of scoring and an update, at any size of vocabulary."""

import dataclasses
from typing import Any

import jax

from opd_jax.config import schema
from opd_jax.models import weights
from opd_jax.selfcheck import phases
from opd_jax.setup.task import Task
from opd_jax.sources.base import Learner
from opd_jax.step import optimizer
from opd_jax.text import masks


def scratch_bytes(task: Task, vocabulary: int) -> int:
    """All but the weights, one copy of their gradients and the optimiser's state."""
    student, teacher = (
        dataclasses.replace(member.architecture, vocabulary=vocabulary)
        for member in (task.pair.student, task.pair.teacher)
    )
    state = optimizer.abstract_state(student, task.mesh, task.settings, has_average=False)
    frozen = {"teacher": weights.abstract(teacher, task.mesh)}
    tables = masks.build_tables([b"x"] * vocabulary, [0], schema.Mask())
    learner = Learner(task.method.spec, task.mesh, state, frozen, tables, tables)
    source = task.method.at(1)
    compiled: Any = phases.learning(learner, source.empty_batch(*source.largest_shape())).compile()
    gradients = sum(4 * weight.size for weight in jax.tree.leaves(state.student))
    return compiled.memory_analysis().temp_size_in_bytes - gradients

"""For each writer of a task's responses, the programs that run and the shapes that they take."""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax.config import schema
from opd_jax.objectives import recipe
from opd_jax.sampling import fixed
from opd_jax.step import program
from opd_jax.types import Rollout


def has_rewards(settings: schema.Settings) -> bool:
    return "advantage" in recipe.from_settings(settings.objective).needs


def needs_host(settings: schema.Settings) -> bool:
    """Whether text or rewards pass through the host between writing and learning."""
    return has_rewards(settings) or settings.responses.writer != "student"


def writers(settings: schema.Settings) -> list[str]:
    """Those that write some of the task's steps."""
    share, other = settings.responses.student_share, settings.responses.writer
    return list(dict.fromkeys([other] * (share < 1) + ["student"] * (share > 0)))


def writer_at(settings: schema.Responses, task_step: int) -> str:
    """The student's steps are spread evenly among the others."""
    before, now = (
        math.floor(settings.student_share * n + 1e-9) for n in (task_step - 1, task_step)
    )
    return "student" if now > before else settings.writer


def student_samples(settings: schema.Settings) -> bool:
    return bool({"student", "rewrite"} & {*writers(settings)})


def teacher_samples(settings: schema.Settings) -> bool:
    return bool({"teacher", "rewrite"} & {*writers(settings)})


def teacher_sampling(settings: schema.Settings) -> schema.Sampling:
    """Every rewrite has a long prompt of its own, so only a wave of them is read at once."""
    rollout = settings.rollout
    if settings.responses.writer != "rewrite":
        return rollout
    wave = min(rollout.slots or rollout.rows, rollout.rows)
    return dataclasses.replace(rollout, prompts=wave, group_size=1)


def jit_student(settings: schema.Settings, mesh: Mesh, dtype: jnp.dtype) -> Any:
    write = functools.partial(program.write_responses, settings=settings, dtype=dtype)
    return program.jit_replicated(write, mesh)


def jit_teacher(settings: schema.Settings, mesh: Mesh, dtype: jnp.dtype) -> Any:
    write = functools.partial(
        program.write_as_teacher,
        settings=settings,
        sampling=teacher_sampling(settings),
        dtype=dtype,
    )
    return program.jit_replicated(write, mesh)


def empty_rollout(settings: schema.Settings, writer: str) -> Rollout:
    """Of the shapes that `program.learn` gets from this writer."""
    rollout = settings.rollout
    group = 1 if settings.has_prompt_per_row else rollout.group_size
    empty = fixed.as_rollout([()] * rollout.rows, group, rollout.max_new_tokens, ())
    if writer != "student":
        return empty
    zeros_PGT = np.zeros(empty.ids_PGT.shape, np.float32)
    advantages_PG = zeros_PGT[..., 0] if has_rewards(settings) else None
    return Rollout(*empty[:3], zeros_PGT, zeros_PGT).with_advantages(advantages_PG)

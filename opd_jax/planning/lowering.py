"""Compiles the real train step for devices that are not there, from shapes alone."""

import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.data.prompt_set import pad
from opd_jax.models import int8_weights, weights
from opd_jax.objectives import recipe
from opd_jax.planning import footprint, memory
from opd_jax.planning.compiled_text import Program
from opd_jax.planning.footprint import Job
from opd_jax.step import optimizer, precision, program, roles, turns, writing
from opd_jax.text import masks
from opd_jax.types import PromptPair, Rollout

_TOTAL = re.compile(r"\(color=0\)\nTotal bytes: (\d+)")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Account(NamedTuple):
    """The compiler's. It gives no program if that does not fit, and may not say by how much."""

    bytes_per_chip: int | None
    program: Program | None = None
    kernels: tuple[str, ...] = ()


class Lowered(NamedTuple):
    lowered: Any
    # The parts of `footprint.held_weights` that are among its arguments.
    reads: set[str]


def lower(settings: schema.Settings, job: Job, devices: Sequence[jax.Device]) -> list[Any]:
    return [each.lowered for each in programs(settings, job, devices)]


def programs(settings: schema.Settings, job: Job, devices: Sequence[jax.Device]) -> list[Lowered]:
    """For models that share a tokenizer, and prompts of `job.prompt_tokens`.

    One program, or where the host has work between them, the writers' and then the updates'.
    """
    mesh = sharding.make_mesh(settings.mesh, devices)
    dtype = precision.compute_dtype(settings.precision, devices[0])
    state = optimizer.abstract_state(job.student, mesh, settings)
    teacher, anchor = (weights.abstract(m, mesh, jnp.bfloat16) for m in (job.teacher, job.student))
    if settings.precision.int8_teacher:
        teacher = int8_weights.quantised(teacher)
    held = teacher if roles.holds_teacher(settings) else None
    frozen: roles.Frozen = roles.Anchored(held, anchor) if roles.holds_anchor(settings) else held
    learns_from = {"student", "optimiser", "average", "anchor"}
    learns_from |= {"teacher"} if recipe.from_settings(settings.objective).needs_teacher else set()

    def shapes(*values: Any) -> Any:
        place = sharding.replicated(mesh)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), values
        )

    # Only the tables' shapes matter, so each token to mask is the same one.
    mask = dataclasses.replace(settings.mask, tokens=(0,) * len(settings.mask.tokens))
    vocabulary = [b"x"] * min(job.student.vocabulary, job.teacher.vocabulary)
    tables = masks.build_tables(vocabulary, [0, 1], mask)
    numbers: Any = np.int32(0), np.int32(1), np.float32(0)

    def inputs(rows: int, teacher_tokens: int = job.prompt_tokens) -> program.StepInputs:
        both = PromptPair(pad([[0]] * rows, job.prompt_tokens), pad([[0]] * rows, teacher_tokens))
        return program.StepInputs(both, *numbers)

    def learning(inputs: program.StepInputs, rollout: Rollout) -> Lowered:
        learn = program.jit_step(settings, job.student, mesh, dtype, program.learn)
        arguments = shapes(tables, inputs, rollout, None)
        return Lowered(learn.lower(state, frozen, *arguments), learns_from)

    def sampling(jitted: Any, *arguments: Any) -> Lowered:
        return Lowered(jitted.lower(state.student, *shapes(tables, *arguments)), {"student"})

    with jax.set_mesh(mesh):
        if settings.environment.name:
            writer = turns.TurnWriter(
                settings,
                settings.rollout,
                job.prompt_tokens,
                mesh,
                dtype,
                settings.precision.int8_cache,
            )
            both, rollout, _ = turns.as_rows([], settings, job.prompt_tokens)
            return [
                sampling(writer.jitted, *writer.largest_arguments()),
                learning(program.StepInputs(both, *numbers), rollout),
            ]
        usual = inputs(settings.rollout.prompts)
        if not writing.needs_host(settings):
            step = program.jit_step(settings, job.student, mesh, dtype)
            return [Lowered(step.lower(state, frozen, *shapes(tables, usual)), learns_from)]

        found, longest = [], footprint.teacher_prompt_tokens(settings, job)
        if writing.student_samples(settings):
            found.append(sampling(writing.jit_student(settings, mesh, dtype), usual))
        if writing.teacher_samples(settings):
            wave = inputs(writing.teacher_sampling(settings).prompts, longest).prompts.teacher
            arguments = shapes(tables, wave, wave.lengths_P, *numbers[:2])
            write = writing.jit_teacher(settings, mesh, dtype).lower(state, frozen, *arguments)
            found.append(Lowered(write, _parts_of_teacher(settings)))
        for name in writing.writers(settings):
            rollout = writing.empty_rollout(settings, name)
            tokens = longest if name == "rewrite" else job.prompt_tokens
            found.append(learning(inputs(len(rollout.ids_PGT), tokens), rollout))
        return found


def _parts_of_teacher(settings: schema.Settings) -> set[str]:
    if roles.holds_teacher(settings):
        return {"teacher"}
    if settings.teacher.weights != "ema":
        return {"student"}
    return {"average", "student"} if settings.lora.rank else {"average"}


def account(lowered: Any) -> Account:
    with tempfile.TemporaryDirectory() as folder:
        try:
            compiled = lowered.compile({"xla_dump_to": folder})
        except jax.errors.JaxRuntimeError as error:
            if not memory.is_exhaustion(error) or "hbm" not in str(error).lower():
                raise
            used = re.search(r"Used ([\d.]+)([KMGT]) of", str(error))
            return Account(int(float(used[1]) * _UNITS[used[2]]) if used else None)
        reports = [path.read_text() for path in Path(folder).glob("*memory-usage-report.txt")]
    # Only the report counts the gaps between buffers, which can be gigabytes.
    allocated = [int(size) for text in reports for size in _TOTAL.findall(text)]
    peak = compiled.memory_analysis().peak_memory_in_bytes
    parsed = Program(compiled.as_text())
    return Account(max([peak, *allocated]), parsed, tuple(parsed.attention_kernels()))

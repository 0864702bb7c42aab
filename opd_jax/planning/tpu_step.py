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
from opd_jax.models import weights
from opd_jax.planning import memory
from opd_jax.planning.compiled_text import Program
from opd_jax.planning.footprint import Job
from opd_jax.step import optimizer, precision, program, turns
from opd_jax.tasks.prompt_set import pad
from opd_jax.text import masks
from opd_jax.types import PromptPair

_TOTAL = re.compile(r"\(color=0\)\nTotal bytes: (\d+)")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Account(NamedTuple):
    """The compiler's. It gives no program if that does not fit, and may not say by how much."""

    bytes_per_chip: int | None
    program: Program | None = None


def lower(settings: schema.Settings, job: Job, devices: Sequence[jax.Device]) -> list[Any]:
    """For models that share a tokenizer, and prompts of `job.prompt_tokens`.

    One program, or in an environment two: the sampler's and the update's.
    """
    mesh = sharding.make_mesh(settings.mesh, devices)
    dtype = precision.compute_dtype(settings.precision, devices[0])
    state = optimizer.abstract_state(job.student, mesh)
    teacher = weights.abstract(job.teacher, mesh, jnp.bfloat16)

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
    with jax.set_mesh(mesh):
        if not settings.environment.name:
            prompts = pad([[0]] * settings.rollout.prompts, job.prompt_tokens)
            inputs = program.StepInputs(PromptPair(prompts, prompts), *numbers)
            step = program.jit_step(settings, job.student, mesh, dtype)
            return [step.lower(state, teacher, *shapes(tables, inputs))]

        writer = turns.TurnWriter(settings, settings.rollout, job.prompt_tokens, mesh, dtype)
        both, rollout, _ = turns.as_rows([], settings, job.prompt_tokens)
        learn = program.jit_step(settings, job.student, mesh, dtype, program.learn)
        rows = shapes(tables, program.StepInputs(both, *numbers), rollout, None)
        return [
            writer.jitted.lower(state.student, *shapes(tables, *writer.largest_arguments())),
            learn.lower(state, teacher, *rows),
        ]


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
    return Account(max([peak, *allocated]), Program(compiled.as_text()))

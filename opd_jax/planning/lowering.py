"""Compiles the real train step for devices that are not there, from shapes alone."""

import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.models import int8_weights, weights
from opd_jax.planning import footprint, memory
from opd_jax.planning.compiled_text import CompiledText
from opd_jax.planning.footprint import Job
from opd_jax.sources.base import Learner
from opd_jax.step import optimizer, own_optimizer
from opd_jax.text import masks

_TOTAL = re.compile(r"\(color=0\)\nTotal bytes: (\d+)")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Account(NamedTuple):
    """The compiler gives no program if that does not fit, and may not say by how much."""

    bytes_per_chip: int | None
    program: CompiledText | None = None
    # The attention kernels, where it stands for all of a step's programs.
    kernels: tuple[str, ...] = ()


class Lowered(NamedTuple):
    lowered: jax.stages.Lowered
    # Of the weights that a run holds and this program does not read, so its account lacks them.
    bytes_beside: float


def programs(settings: schema.Settings, job: Job, devices: Sequence[jax.Device]) -> list[Lowered]:
    """Lowers those of the task's sources, for models that share a tokenizer."""
    mesh, method = sharding.make_mesh(settings.mesh, devices), job.method(settings)
    spec = method.spec
    own_optimizer.fingerprint(settings, job.student)  # It explains any mistake.
    state = optimizer.abstract_state(job.student, mesh, settings, spec.teacher == "average")
    state = state.carrying(method.carried(""), mesh)
    teacher, reference = (
        weights.abstract(model, mesh, jnp.bfloat16)
        for model in (job.teacher, footprint.reference_shape(settings, job.student))
    )
    if settings.precision.int8_teacher:
        teacher = int8_weights.quantised(teacher)
    frozen = {"teacher": teacher, "reference": reference}
    frozen = {name: frozen[name] for name in frozen.keys() & {spec.teacher, spec.reference}}
    # Only the tables' shapes matter, so each token to mask is the same one.
    mask = dataclasses.replace(settings.mask, tokens=(0,) * len(settings.mask.tokens))
    vocabulary = [b"x"] * min(job.student.vocabulary, job.teacher.vocabulary)
    tables = masks.build_tables(vocabulary, [0, 1], mask)
    learner = Learner(spec, mesh, state, frozen, tables, tables)

    held = footprint.estimate(settings, job).held

    def unread(program: Program) -> set[str]:
        if program.updates_state:
            return {"idle teachers"} | (set() if spec.objective.needs_teacher else {"teacher"})
        if program.arguments[0] is state.student or spec.teacher == "base":
            return held.keys() - {"student", "carried"}
        # An average of adapters comes with their base.
        with_base = spec.teacher == "average" and settings.lora.rank
        return held.keys() - ({"average", "student"} if with_base else {spec.teacher})

    found = [program for source in method.sources for program in source.programs(learner)]
    return [Lowered(p.lower(), sum(held.get(part, 0) for part in unread(p))) for p in found]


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
    return Account(max([peak, *allocated]), CompiledText(compiled.as_text()))

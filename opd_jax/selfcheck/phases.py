"""A step's three phases are compiled apart to be timed, since one program has one clock."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.selfcheck.timing import timed
from opd_jax.step import precision, program, score, update, writing
from opd_jax.step.optimizer import TrainState
from opd_jax.text.masks import TokenTables
from opd_jax.types import Rollout, Targets


class Phases(NamedTuple):
    """Each is jitted or compiled. Use them under `jax.set_mesh`."""

    rollout: Any
    score: Any
    update: Any


class Operands(NamedTuple):
    """These are a step's arguments, as arrays or as shapes."""

    state: TrainState
    teacher: Decoder
    tables: TokenTables
    inputs: program.StepInputs


def jitted(
    settings: schema.Settings, student: Architecture, mesh: Mesh, dtype: jnp.dtype
) -> Phases:
    def scoring(
        teacher: Decoder, tables: TokenTables, inputs: program.StepInputs, rollout: Rollout
    ) -> Targets:
        responses = inputs.prompts.teacher, rollout.ids_PGT
        with precision.numerics(settings, dtype):
            return score.score(
                teacher,
                *responses,
                tables,
                settings,
                dtype,
                None,
                rollout.lengths_PG,
                settings.log.signals,
            )

    def updating(
        state: TrainState,
        tables: TokenTables,
        inputs: program.StepInputs,
        rollout: Rollout,
        targets: Targets,
        *,
        settings: schema.Settings,
        dtype: jnp.dtype,
    ) -> Any:
        mask_PGT = program.loss_mask(tables, rollout, None, settings.mask)
        responses = inputs.prompts.student, rollout, mask_PGT, targets
        with precision.numerics(settings, dtype):
            return update.update(state, *responses, tables, inputs.learning_rate, settings, dtype)

    return Phases(
        writing.jit_student(settings, mesh, dtype),
        program.jit_replicated(scoring, mesh),
        program.jit_step(settings, student, mesh, dtype, updating),
    )


def compiled(phases: Phases, operands: Operands, mesh: Mesh) -> Phases:
    """Compiles the three at once, each in a thread."""
    state, teacher, *common = operands
    placed = functools.partial(jax.ShapeDtypeStruct, sharding=sharding.replicated(mesh))

    def results(lowered: Any) -> Any:
        return jax.tree.map(lambda array: placed(array.shape, array.dtype), lowered.out_info)

    with ThreadPoolExecutor(len(phases)) as threads, jax.set_mesh(mesh):
        lowered = phases.rollout.lower(state.student, *common)
        jobs, rollout = [threads.submit(lowered.compile)], results(lowered).rollout
        lowered = phases.score.lower(teacher, *common, rollout)
        jobs.append(threads.submit(lowered.compile))
        lowered = phases.update.lower(state, *common, rollout, results(lowered))
        jobs.append(threads.submit(lowered.compile))
    return Phases(*(job.result() for job in jobs))


def run(
    phases: Phases, operands: Operands
) -> tuple[TrainState, program.StepOutputs, dict[str, float]]:
    """Returns what `program.train_step` does, and each phase's seconds. The state is donated."""
    (state, teacher, *common), seconds = operands, {}
    (rollout, counts), seconds["rollout"] = timed(phases.rollout, state.student, *common)
    targets, seconds["score"] = timed(phases.score, teacher, *common, rollout)
    (state, report), seconds["update"] = timed(phases.update, state, *common, rollout, targets)
    unused: Any = None
    return state, program.StepOutputs(rollout, unused, unused, report, decoded=counts), seconds

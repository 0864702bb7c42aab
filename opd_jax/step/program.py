"""Rollout, scoring and updates as one jitted program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import recipe
from opd_jax.sampling import sampler
from opd_jax.step import (
    buckets,
    kept_programs,
    optimizer,
    precision,
    probes,
    reading,
    roles,
    score,
    token_signals,
    update,
)
from opd_jax.step.optimizer import TrainState
from opd_jax.text import masks, translation
from opd_jax.types import (
    Alignment,
    DecodeCounts,
    IfNeeded,
    PromptPair,
    Prompts,
    Rollout,
    Sampled,
    Targets,
)

# Past every prompt's number, so that a rewrite does not reuse its draft's randomness.
_TEACHER_STREAM = 2**31 - 1
# Positions. A rollout's targets are as long as the cap, however early its responses end, and a CPU
# is slow to fill so many. With fewer, scoring ahead is better: it shares the update's memory.
MOST_TARGETS_ON_CPU = 2**17


class StepInputs(NamedTuple):
    """What changes from step to step. As arguments, a new seed or rate compiles nothing."""

    prompts: PromptPair
    seed: jax.Array
    step: jax.Array
    learning_rate: jax.Array


class StepOutputs(NamedTuple):
    rollout: Rollout
    loss_mask_PGT: jax.Array
    # None if the objective needs no teacher.
    teacher_logprobs_PGT: IfNeeded
    updates: update.UpdateReport
    alignment: Alignment | None = None
    # With an alignment: whether the teacher has the sampled token.
    is_shared_PGT: jax.Array | None = None
    # Scalars, with `log.signals`.
    signals: IfNeeded = None
    # Of all the step's token loops. Whoever ran them fills it in.
    decoded: DecodeCounts | None = None


def step_key(seed: jax.Array, step: jax.Array | int) -> jax.Array:
    """Training steps count from 1, which leaves step 0's randomness to evaluation."""
    return jax.random.fold_in(jax.random.key(seed), step)


def write_responses(
    student: Decoder,
    tables: masks.TokenTables,
    inputs: StepInputs,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> Sampled:
    prompts, key = inputs.prompts.student, step_key(inputs.seed, inputs.step)
    with precision.numerics(settings, dtype):
        return sampler.sample(
            student,
            prompts,
            key,
            tables,
            settings.rollout,
            dtype,
            settings.student_temperature,
            int8_cache=settings.precision.int8_cache,
        )


def write_turn(
    student: Decoder,
    tables: masks.TokenTables,
    prompts: Prompts,
    episodes_P: jax.Array,
    key_path: jax.Array,
    copies_P: jax.Array | None = None,
    *,
    settings: schema.Settings,
    sampling: schema.Sampling,
    dtype: jnp.dtype,
    int8_cache: bool = False,
) -> Sampled:
    """One response for each of these episodes. `key_path` holds the seed, the step and the turn."""
    key = jax.random.fold_in(step_key(key_path[0], key_path[1]), key_path[2])
    sampling = dataclasses.replace(sampling, group_size=1)
    with precision.numerics(settings, dtype):
        return sampler.sample(
            student,
            prompts,
            key,
            tables,
            sampling,
            dtype,
            settings.student_temperature,
            numbers_P=episodes_P,
            copies_P=copies_P,
            int8_cache=int8_cache,
        )


def write_as_teacher(
    state: TrainState,
    frozen: roles.Frozen,
    tables: masks.TokenTables,
    prompts: Prompts,
    numbers_P: jax.Array,
    seed: jax.Array,
    step: jax.Array,
    *,
    settings: schema.Settings,
    sampling: schema.Sampling,
    dtype: jnp.dtype,
) -> Sampled:
    """The teacher's responses, in its own `tables`."""
    key = jax.random.fold_in(step_key(seed, step), _TEACHER_STREAM)
    teacher = roles.teacher(state, frozen, settings)
    assert teacher is not None
    with precision.numerics(settings, dtype):
        return sampler.sample(teacher, prompts, key, tables, sampling, dtype, numbers_P=numbers_P)


def align_on_device(tables: masks.TokenTables, rollout: Rollout) -> Alignment | None:
    """None if the teacher reads the student's ids as they are."""
    if tables.translation is None:
        return None
    assert tables.translation.spelling_VJ is not None, "Different tokenizers align on the host."
    return translation.respell(tables.translation.spelling_VJ, rollout.ids_PGT, rollout.lengths_PG)


def learn(
    state: TrainState,
    teacher: roles.Frozen,
    tables: masks.TokenTables,
    inputs: StepInputs,
    rollout: Rollout,
    alignment: Alignment | None,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[TrainState, StepOutputs]:
    """Scores a rollout and updates the student on it. With an environment, its rows are turns."""
    prompts, ids_PGT = inputs.prompts, rollout.ids_PGT
    objective = recipe.from_settings(settings.objective)
    alignment = (alignment or align_on_device(tables, rollout)) if objective.needs_teacher else None

    with precision.numerics(settings, dtype):
        if rollout.logprobs_PGT is None and reading.comes_first(settings, alignment):
            rollout = reading.read(state.student, prompts.student, rollout, tables, settings, dtype)
        loss_mask_PGT = loss_mask(tables, rollout, alignment, settings.mask)
        targets: Targets | update.Unscored = update.Unscored(teacher, prompts.teacher)
        if scores_ahead(settings, is_aligned=alignment is not None):
            model = roles.teacher(state, teacher, settings)
            assert model is not None
            more = alignment, rollout.lengths_PG, settings.log.signals
            scores = score.score(model, prompts.teacher, ids_PGT, tables, settings, dtype, *more)
            targets, prompts = jax.lax.optimization_barrier((scores, prompts))
        apply: Any = update.update_on_turns if settings.has_prompt_per_row else update.update
        state, report = apply(
            state,
            prompts.student,
            rollout,
            loss_mask_PGT,
            targets,
            tables,
            inputs.learning_rate,
            settings,
            dtype,
            alignment,
        )
    teacher_logprobs_PGT, read_PGT = jax.tree.map(
        lambda x: x.reshape(ids_PGT.shape), (report.teacher_logprobs_RT, report.reading_RT)
    )
    if read_PGT is not None:
        rollout = reading.filled(rollout, *read_PGT)
    signals = None
    if settings.log.signals:
        signals = token_signals.measure(rollout, teacher_logprobs_PGT, loss_mask_PGT, alignment)
        signals |= probes.means(report.signal_sums) if report.signal_sums else {}
    report = report._replace(teacher_logprobs_RT=None, reading_RT=None, signal_sums=None)
    is_shared_PGT = tables.translation and tables.translation.teacher_id_V[ids_PGT] >= 0
    outputs = rollout, loss_mask_PGT, teacher_logprobs_PGT, report, alignment, is_shared_PGT
    state = optimizer.averaged(state, settings.teacher.ema_decay)
    return state, StepOutputs(*outputs, signals=signals)


def scores_ahead(settings: schema.Settings, platform: str = "", is_aligned: bool = False) -> bool:
    """Whether the teacher scores the whole rollout before the updates, and not inside them."""
    objective = recipe.from_settings(settings.objective)
    is_inside = settings.has_prompt_per_row or settings.teacher.weights == "live"
    cap, platform = settings.rollout.max_new_tokens, platform or sharding.platform()
    if platform == "cpu" and settings.rollout.rows * cap > MOST_TARGETS_ON_CPU:
        is_inside |= len(buckets.lengths(settings, cap, platform)) > 1 and not is_aligned
    return objective.needs_teacher and not objective.needs_both_heads and not is_inside


def loss_mask(
    tables: masks.TokenTables, rollout: Rollout, alignment: Alignment | None, settings: schema.Mask
) -> jax.Array:
    kept_PGT = masks.loss_mask(tables, rollout.ids_PGT, rollout.lengths_PG)
    if alignment:
        kept_PGT = masks.whole_spans(kept_PGT, alignment)
    if (share := settings.top_entropy) < 1:
        kept_PGT &= masks.highest_entropy(rollout.entropy_PGT, rollout.lengths_PG, share)
    return kept_PGT


def train_step(
    state: TrainState,
    teacher: roles.Frozen,
    tables: masks.TokenTables,
    inputs: StepInputs,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[TrainState, StepOutputs]:
    rollout, counts = write_responses(state.student, tables, inputs, settings=settings, dtype=dtype)
    # The barriers keep each phase from starting early, so the phases share their memory.
    rollout, inputs = jax.lax.optimization_barrier((rollout, inputs))
    state, outputs = learn(
        state, teacher, tables, inputs, rollout, None, settings=settings, dtype=dtype
    )
    return state, outputs._replace(decoded=counts)


def jit_step(
    settings: schema.Settings,
    student: Architecture,
    mesh: Mesh,
    dtype: jnp.dtype,
    function: Callable[..., tuple[TrainState, StepOutputs]] = train_step,
) -> Any:
    """`train_step` or `learn`, with the state donated. Use it under `jax.set_mesh(mesh)`."""
    shapes = optimizer.abstract_state(student, mesh, settings)
    state_shardings = jax.tree.map(lambda x: x.sharding, shapes)
    jit = functools.partial(
        jax.jit,
        donate_argnums=0,
        out_shardings=(state_shardings, sharding.replicated(mesh)),
        compiler_options=compiler_options(mesh),
    )
    step = functools.partial(function, settings=settings, dtype=dtype)
    return kept_programs.kept(jit, step, mesh, student)


def jit_replicated(function: Callable[..., Any], mesh: Mesh) -> Any:
    """For a program whose results the host reads."""
    jit = functools.partial(
        jax.jit, out_shardings=sharding.replicated(mesh), compiler_options=compiler_options(mesh)
    )
    return kept_programs.kept(jit, function, mesh)


def compiler_options(mesh: Mesh) -> dict[str, str]:
    platform = mesh.devices.flat[0].platform
    if platform == "tpu":
        # Gathers a weight in one piece, and not as a ring of small products for each use.
        return {"xla_jf_spmd_threshold_for_windowed_einsum_mib": "1000000"}
    if platform != "cpu":
        return {}
    # By default a CPU starts every operation as early as it can, which doubles the scratch memory.
    return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

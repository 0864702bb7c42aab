"""A spec is all that traced code knows of a run's settings: resolved once, frozen and hashable."""

import dataclasses
from typing import Literal

from opd_jax.config import methods, schema
from opd_jax.models import lora
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import recipe
from opd_jax.ops.backends import Backend
from opd_jax.step import microbatches
from opd_jax.step.optimizer import TrainState

# The models that a run holds beside its state, by name: "teacher", "reference".
Frozen = dict[str, Decoder]
# Where a model's weights are: under a name of `Frozen`, or in the state. None is held twice.
Place = Literal["teacher", "reference", "student", "average", "base"]

# Positions. A batch's targets are as long as the cap, however early its responses end, and a CPU
# is slow to fill so many. With fewer, scoring ahead is better: it shares the update's memory.
MOST_TARGETS_ON_CPU = 2**17


@dataclasses.dataclass(frozen=True)
class ScoreSpec:
    """This says how a model reads a batch."""

    backend: Backend
    microbatched: microbatches.MicrobatchLoop
    student_temperature: float = 1.0
    teacher_temperature: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepSpec(ScoreSpec):
    """This says how the student learns from a batch."""

    objective: recipe.Recipe
    # Without a teacher or a reference, the student stands in, and nothing reads it.
    teacher: Place
    reference: Place
    # Whether the teacher scores the whole batch before the updates, and not inside them.
    scores_ahead: bool
    updates: int
    remat: bool
    # Of the student's sampler.
    int8_cache: bool
    top_entropy: float
    optimizer: schema.Optimizer
    ema_decay: float
    signals: bool


def of(settings: schema.Settings, backend: Backend, has_prompt_per_row: bool) -> StepSpec:
    objective, train = recipe.from_settings(settings.objective), settings.train
    loop = _loop(settings, backend, has_prompt_per_row)
    teacher, reference = places(settings)
    # Hidden states for a whole batch can be as large as the teacher, and a live teacher changes
    # with every update.
    is_inside = objective.needs_both_heads or teacher == "student" or has_prompt_per_row
    if backend.platform == "cpu" and isinstance(loop, microbatches.Bucketed):
        is_inside |= settings.rollout.rows * settings.rollout.max_new_tokens > MOST_TARGETS_ON_CPU
    return StepSpec(
        backend,
        loop,
        settings.student_temperature,
        settings.teacher_temperature,
        objective=objective,
        teacher=teacher,
        reference=reference,
        scores_ahead=objective.needs_teacher and not is_inside,
        updates=train.updates_per_rollout,
        remat=train.remat,
        int8_cache=settings.precision.int8_cache,
        top_entropy=settings.mask.top_entropy,
        # The rate reaches the program as an array, so that a change to it compiles nothing.
        optimizer=dataclasses.replace(
            settings.optimizer, learning_rate=0.0, warmup_steps=0, schedule="constant"
        ),
        ema_decay=settings.teacher.ema_decay,
        signals=settings.log.signals,
    )


def _loop(
    settings: schema.Settings, backend: Backend, has_prompt_per_row: bool
) -> microbatches.MicrobatchLoop:
    train, rollout = settings.train, settings.rollout
    is_tpu, cap = backend.platform == "tpu", rollout.max_new_tokens
    if has_prompt_per_row:
        # Shards would exchange their prompts' keys, and no TPU compiler has seen these loops.
        shares = backend.row_shards == 1 and not is_tpu
        shares = shares if train.share_prompts is None else train.share_prompts
        if shares and settings.environment.name and rollout.group_size > 1:
            return microbatches.ByDistinctPrompts(train.microbatch_tokens)
        return microbatches.WithPrompts(train.microbatch_tokens)
    # No TPU compiler has seen more than one bucket, so there it takes a setting.
    count = train.length_buckets or (1 if is_tpu or rollout.ignore_stop else cap)
    if len(lengths := microbatches.bucket_lengths(cap, count)) > 1:
        return microbatches.Bucketed(train.microbatch_tokens, lengths)
    return microbatches.Even(train.microbatch_tokens)


def places(settings: schema.Settings) -> tuple[Place, Place]:
    """Returns the teacher's and the reference's, which is the student as it began."""
    is_as_student, has_adapters = methods.is_student_at_start(settings), settings.lora.rank > 0
    teacher: Place = "base" if is_as_student and has_adapters else "teacher"
    if not settings.teacher.model or settings.teacher.weights in ("live", "ema"):
        teacher = "average" if settings.teacher.weights == "ema" else "student"
    if not recipe.from_settings(settings.objective).with_reference:
        return teacher, "student"
    return teacher, "base" if has_adapters else "teacher" if is_as_student else "reference"


def find(place: Place, state: TrainState, frozen: Frozen) -> Decoder:
    if place == "average":
        return lora.with_trainable(state.student, state.average)
    if place == "base":
        return lora.base(state.student)
    return state.student if place == "student" else frozen[place]

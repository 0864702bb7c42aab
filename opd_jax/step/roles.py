"""Which weights teach, and which anchor. None is held twice."""

from typing import NamedTuple

from opd_jax.config import methods, schema
from opd_jax.models import lora
from opd_jax.models.decoder import Decoder
from opd_jax.step.optimizer import TrainState


class Anchored(NamedTuple):
    teacher: Decoder | None
    anchor: Decoder


# What a run holds beside its state: as a rule the teacher.
Frozen = Decoder | Anchored | None


def holds_teacher(settings: schema.Settings) -> bool:
    """Whether there is a teacher, and the state does not have its weights."""
    in_state = settings.teacher.weights in ("live", "ema") or (
        settings.lora.rank and methods.is_student_at_start(settings)
    )
    return bool(settings.teacher.model) and not in_state


def holds_anchor(settings: schema.Settings) -> bool:
    """Whether there is an anchor, and neither the state nor the teacher has its weights."""
    elsewhere = settings.lora.rank or methods.is_student_at_start(settings)
    return bool(settings.objective.anchor_share) and not elsewhere


def teacher(state: TrainState, frozen: Frozen, settings: schema.Settings) -> Decoder | None:
    if holds_teacher(settings) or not settings.teacher.model:
        return frozen.teacher if isinstance(frozen, Anchored) else frozen
    if settings.teacher.weights == "ema":
        return lora.with_trainable(state.student, state.average)
    return state.student if settings.teacher.weights == "live" else lora.base(state.student)


def anchor(state: TrainState, frozen: Frozen, settings: schema.Settings) -> Decoder | None:
    """The student as it began."""
    if not settings.objective.anchor_share:
        return None
    if isinstance(frozen, Anchored):
        return frozen.anchor
    return lora.base(state.student) if settings.lora.rank else frozen

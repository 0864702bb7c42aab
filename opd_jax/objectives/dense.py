"""The objectives also work on whole arrays of logits, for use in other trainers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.config import schema, validation
from opd_jax.errors import UserError
from opd_jax.objectives import inputs, recipe
from opd_jax.objectives.contract import LossFunction
from opd_jax.ops.distribution import Distribution, logsumexp

_NEEDS_OF_TOKENS = {"sampled", "returns", "likelihood", "advantage"}


def token_loss(
    name: str | LossFunction,
    *,
    student_logits: jax.typing.ArrayLike,
    teacher_logits: jax.typing.ArrayLike | None = None,
    tokens: jax.typing.ArrayLike | None = None,
    k: int = 32,
    support: str = "teacher",
    add_sampled: bool = False,
    **options: Any,
) -> jax.Array:
    """Returns the `[...]` float32 losses of `[..., V]` logits, differentiable in the student's.

    `name` is a built-in objective's, or a function made with `opd_jax.objective`; `options` go to
    it. `tokens` are the `[...]` sampled ids: one outside the vocabulary, such as a padding label,
    adds no term. Divide the logits by a temperature yourself. Positions count along the last axis.

    `sft` and `grpo` need no `teacher_logits`. `grpo` takes `advantages=` that broadcast to `[...]`.
    A logit of -inf forbids its token. One that is NaN or +inf makes its position's loss NaN.
    """
    if not isinstance(k, int | np.integer) or k < 1:
        raise UserError(f"k is {k!r}, but it must be a whole number, at least 1.")
    choices = validation.checked("objective", {"support": support}, schema.Objective)
    advantages = 0.0
    if "advantage" in recipe.function_of(name).needs:
        if "advantages" not in options:
            raise UserError("This objective weighs each response. Pass advantages=.")
        advantages = options.pop("advantages")
    settings = schema.Objective(
        name, int(k), support=choices.support, add_sampled=add_sampled, options=options
    )
    loss = recipe.from_settings(settings)
    if teacher_logits is None and loss.needs_teacher:
        raise UserError(f"{loss.function.__name__} needs a teacher. Pass teacher_logits=.")
    student_V = jnp.asarray(student_logits)
    teacher_V = student_V if teacher_logits is None else jnp.asarray(teacher_logits)
    if student_V.shape != teacher_V.shape or not student_V.ndim:
        raise UserError(
            f"The student's logits have shape {student_V.shape} and the teacher's "
            f"{teacher_V.shape}. Give both as [..., V]; cut padded heads to the tokenizer's size."
        )
    shape = student_V.shape[:-1]
    if tokens is None and (add_sampled or loss.needs & _NEEDS_OF_TOKENS):
        raise UserError(f"{loss.function.__name__} needs the sampled ids here. Pass tokens=.")
    ids = jnp.zeros(shape, jnp.int32) if tokens is None else jnp.asarray(tokens)
    if ids.shape != shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(f"tokens is {ids.dtype}, {ids.shape}. Give integers of shape {shape}.")
    try:
        by_token = jnp.broadcast_to(jnp.asarray(advantages), shape)
    except ValueError:
        raise UserError(
            f"advantages do not broadcast to {shape}. For one a response, add a last axis of 1."
        ) from None
    losses = loss(loss_inputs(loss, student_V, teacher_V, ids, by_token))[0].reshape(shape)
    read = (student_V, teacher_V) if loss.needs_teacher else (student_V,)
    nans = inputs.nan_where_any(*(logsumexp(logits_V.astype(jnp.float32)) for logits_V in read))
    return losses + jnp.where((ids >= 0) & (ids < student_V.shape[-1]), nans, 0)


def loss_inputs(
    loss: recipe.Recipe,
    student_V: jax.Array,
    teacher_V: jax.Array,
    ids: jax.Array,
    advantages: jax.Array | None = None,
) -> inputs.Arrays:
    """Returns what `loss` needs, with all positions on one axis."""
    *shape, size = student_V.shape
    # An id one past the vocabulary stands for every id that is no token.
    tokens_M = jnp.where((ids >= 0) & (ids < size), ids.astype(jnp.int32), size).ravel()
    is_compared_V = jnp.arange(size + 1) < size
    student, teacher = (
        Distribution.of(logits.astype(jnp.float32).reshape(-1, size))
        for logits in (student_V, jax.lax.stop_gradient(teacher_V))
    )
    chosen = None
    if "support" in loss.needs:
        chosen = inputs.choose_support(
            loss.settings,
            student_MV=student.logits_MV,
            teacher_MV=teacher.logits_MV,
            tokens_M=tokens_M,
            is_compared_V=is_compared_V,
        )
    summaries = [inputs.summarise(loss.needs, m, chosen, tokens_M) for m in (student, teacher)]
    arrays = inputs.from_summaries(loss.needs, *summaries)
    sampled = inputs.of_sampled(summaries[0], summaries[1], tokens_M, is_compared_V)
    if "sampled" in loss.needs:
        arrays |= sampled
    if "returns" in loss.needs:
        log_p_M = sampled["log_p_sampled"]
        arrays |= inputs.of_returns(log_p_M, None, log_p_M - sampled["log_q_sampled"])
    is_token_M = tokens_M < size
    advantages_M = jnp.where(is_token_M, 0.0 if advantages is None else advantages.ravel(), 0)
    log_p_M = jnp.where(is_token_M, summaries[0].sampled_logprob, 0)
    arrays = inputs.of_student(loss.needs, log_p_M, None, advantages_M) | arrays
    if "vocabulary" in loss.needs:
        arrays |= inputs.of_vocabulary(student, teacher, size)
    if "position" in loss.needs:
        length = shape[-1] if shape else 1
        positions_M = jnp.arange(len(tokens_M)) % length
        arrays |= {"position": positions_M, "length": jnp.full_like(positions_M, length)}
    return arrays

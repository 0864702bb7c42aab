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

_OF_RESPONSES = {"advantage", "reward", "weight"}


def token_loss(
    name: str | LossFunction,
    *,
    student_logits: jax.typing.ArrayLike,
    teacher_logits: jax.typing.ArrayLike | None = None,
    reference_logits: jax.typing.ArrayLike | None = None,
    tokens: jax.typing.ArrayLike | None = None,
    k: int = 32,
    support: str = "teacher",
    add_sampled: bool = False,
    **options: Any,
) -> jax.Array:
    """Returns a float32 loss for each position, differentiable in the student's logits.

    `name` is a built-in objective's name or your own objective, and `options` go to it. Logits are
    `[..., V]`, and you divide them by any temperature. `tokens` are the sampled ids, `[...]`, with
    time as the last axis. One outside the vocabulary, such as padding, adds no term.

    `sft` and `grpo` need no `teacher_logits`. Where an objective needs them, pass
    `reference_logits`, `advantages`, `rewards` or `weights`. The last three broadcast to `[...]`. A
    logit of -inf forbids its token, and NaN or +inf makes the loss NaN.
    """
    if not isinstance(k, int | np.integer) or k < 1:
        raise UserError(f"k is {k!r}, but it must be a whole number, at least 1.")
    choices = validation.checked("objective", {"support": support}, schema.Objective)
    given = {}
    for need in sorted(recipe.function_of(name).needs & _OF_RESPONSES):
        if f"{need}s" not in options:
            raise UserError(f"This objective reads each response's {need}. Pass {need}s=.")
        given[need] = options.pop(f"{need}s")
    settings = schema.Objective(
        name, int(k), support=choices.support, add_sampled=add_sampled, options=options
    )
    loss = recipe.from_settings(settings)
    if teacher_logits is None and loss.needs_teacher:
        raise UserError(f"{loss.function.__name__} needs a teacher. Pass teacher_logits=.")
    if reference_logits is None and loss.needs_reference:
        raise UserError(f"{loss.function.__name__} needs a reference. Pass reference_logits=.")
    student_V = jnp.asarray(student_logits)
    reference_V = student_V if reference_logits is None else jnp.asarray(reference_logits)
    teacher_V = student_V if teacher_logits is None else jnp.asarray(teacher_logits)
    for role, other_V in (("teacher", teacher_V), ("reference", reference_V)):
        if student_V.shape != other_V.shape or not student_V.ndim:
            raise UserError(
                f"The student's logits have shape {student_V.shape} and the {role}'s "
                f"{other_V.shape}. Give both as [..., V]; cut padded heads to the tokenizer's size."
            )
    shape = student_V.shape[:-1]
    if tokens is None and (add_sampled or loss.uses_sampled_token):
        raise UserError(f"{loss.function.__name__} needs the sampled ids here. Pass tokens=.")
    ids = jnp.zeros(shape, jnp.int32) if tokens is None else jnp.asarray(tokens)
    if ids.shape != shape or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UserError(f"tokens is {ids.dtype}, {ids.shape}. Give integers of shape {shape}.")
    try:
        by_token = {need: jnp.broadcast_to(jnp.asarray(x), shape) for need, x in given.items()}
    except ValueError:
        raise UserError(
            f"The {'s or '.join(given)}s do not broadcast to {shape}. For one a response, add a "
            "last axis of 1."
        ) from None
    arrays = loss_inputs(loss, student_V, teacher_V, reference_V, ids, by_token)
    losses = loss(arrays)[0].reshape(shape)
    read = [student_V, *[teacher_V] * loss.needs_teacher, *[reference_V] * loss.needs_reference]
    nans = inputs.nan_where_any(*(logsumexp(logits_V.astype(jnp.float32)) for logits_V in read))
    return losses + jnp.where((ids >= 0) & (ids < student_V.shape[-1]), nans, 0)


def loss_inputs(
    loss: recipe.Recipe,
    student_V: jax.Array,
    teacher_V: jax.Array,
    reference_V: jax.Array,
    ids: jax.Array,
    of_responses: inputs.Arrays,
) -> inputs.Arrays:
    """Returns what `loss` needs, with all positions on one axis."""
    *shape, size = student_V.shape
    # An id one past the vocabulary stands for every id that is no token.
    tokens_M = jnp.where((ids >= 0) & (ids < size), ids.astype(jnp.int32), size).ravel()
    is_compared_V = jnp.arange(size + 1) < size
    student, teacher, reference = (
        Distribution.of(logits.astype(jnp.float32).reshape(-1, size))
        for logits in (student_V, *jax.lax.stop_gradient((teacher_V, reference_V)))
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
    given_M, ones_M = jax.tree.map(jnp.ravel, of_responses), jnp.ones(len(tokens_M))
    advantages_M = jnp.where(is_token_M, given_M.get("advantage", 0.0), 0)
    rewards_M, weights_M = (given_M.get(need, ones_M) for need in ("reward", "weight"))
    arrays |= inputs.of_response(loss.needs, rewards_M, weights_M)
    log_p_M = jnp.where(is_token_M, summaries[0].sampled_logprob, 0)
    arrays = inputs.of_student(loss.needs, log_p_M, None, advantages_M) | arrays
    if "vocabulary" in loss.needs:
        arrays |= inputs.of_vocabulary(student, teacher, size)
    if "reference" in loss.function.needs:
        arrays |= inputs.of_reference(arrays, reference, is_compared_V)
    if "position" in loss.needs:
        length = shape[-1] if shape else 1
        positions_M = jnp.arange(len(tokens_M)) % length
        arrays |= {"position": positions_M, "length": jnp.full_like(positions_M, length)}
    return arrays

"""Reads from the two models what an objective needs. The dense and the fused form share this."""

import jax
import jax.numpy as jnp

from opd_jax.objectives.divergences import renormalised
from opd_jax.objectives.supports import Support
from opd_jax.ops.distribution import LOGPROB_FLOOR, Distribution, floored
from opd_jax.types import IfNeeded, Targets

Arrays = dict[str, jax.Array]

# Far past any clipping, and small enough that the ratio cannot overflow.
_MAX_LOG_RATIO = 20.0


def summarise(
    needs: frozenset[str], model: Distribution, support: Support | None, tokens_M: jax.Array
) -> Targets:
    """A few numbers a position. What `needs` leaves out is None."""
    return Targets(
        support_ids_TK=support and support.ids_MK,
        support_logprobs_TK=support and model.at(support.ids_MK),
        sampled_logprobs_T=model.at_token(tokens_M),
        in_support_TK=support and support.valid_MK,
        tail_logprobs_T=model.outside(*support) if support and "tail" in needs else None,
        entropy_T=model.entropy() if "entropy" in needs else None,
    )


def from_summaries(needs: frozenset[str], student: Targets, teacher: Targets) -> Arrays:
    """The inputs for "support", "normalisers", "tail" and "entropy"."""
    arrays: Arrays = {}
    valid_MK = teacher.in_support_TK
    if "support" in needs:
        arrays |= {"ids": teacher.support_ids_TK, "in_support": valid_MK}
    for name, role, model in (("log_p", "student", student), ("log_q", "teacher", teacher)):
        if "support" in needs:
            arrays[f"{name}_hat"] = renormalised(model.support_logprobs_TK, valid_MK)
        if {"support", "normalisers"} <= needs:
            arrays[name] = jnp.where(valid_MK, floored(model.support_logprobs_TK), LOGPROB_FLOOR)
        if {"support", "tail"} <= needs:
            arrays[f"{name}_tail"] = floored(model.tail_logprobs_T)
        if "entropy" in needs:
            arrays[f"{role}_entropy"] = model.entropy_T
    return arrays


def of_vocabulary(student: Distribution, teacher: Distribution, size: int) -> Arrays:
    """`size` is the number of ids, past which the heads may be padded differently."""
    log_p, log_q = (
        Distribution(model.logits_MV[:, :size], model.normaliser_M).floored_MV
        for model in (student, teacher)
    )
    return {"log_p_all": log_p, "log_q_all": log_q}


def of_sampled(
    student: Targets, teacher: Targets, tokens_M: jax.Array, is_compared_V: jax.Array
) -> Arrays:
    """A token that the teacher lacks gets the floor for both models: r = 0, and no gradient."""
    log_p, log_q = (
        jnp.where(is_compared_V[tokens_M], floored(model.sampled_logprobs_T), LOGPROB_FLOOR)
        for model in (student, teacher)
    )
    return {"token": tokens_M, "log_p_sampled": log_p, "log_q_sampled": log_q}


def of_returns(logprobs_M: jax.Array, old_M: jax.Array | None, returns_M: jax.Array) -> Arrays:
    """`old_M` is the tokens' log-probability when they were drawn, if it has moved since."""
    return {"return_to_go": jax.lax.stop_gradient(returns_M), "ratio": _ratio(logprobs_M, old_M)}


def of_student(
    needs: frozenset[str], logprobs_M: jax.Array, old_M: jax.Array | None, advantages_M: IfNeeded
) -> Arrays:
    """The inputs for "likelihood" and "advantage"."""
    arrays = {"log_p_token": floored(logprobs_M)} if "likelihood" in needs else {}
    if "advantage" in needs:
        arrays |= {"advantage": advantages_M, "ratio": _ratio(logprobs_M, old_M)}
    return arrays


def nan_where_any(*witnesses_M: IfNeeded) -> jax.Array:
    """Returns NaN where a witness is NaN and 0 elsewhere, as a rule to be added to a loss.

    A broken model need not show in a loss by itself: its top K can come out empty, and an
    objective may clip or select. One NaN logit makes all of a position's log-probabilities NaN,
    so a single one is witness enough.
    """
    is_nan_M = jnp.stack([jnp.isnan(x_M) for x_M in witnesses_M if x_M is not None]).any(0)
    return jnp.where(is_nan_M, jnp.nan, 0.0)


def _ratio(logprobs_M: jax.Array, old_M: jax.Array | None) -> jax.Array:
    logprobs_M = floored(logprobs_M)
    log_ratio_M = logprobs_M - jax.lax.stop_gradient(logprobs_M if old_M is None else old_M)
    return jnp.exp(jnp.clip(log_ratio_M, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))

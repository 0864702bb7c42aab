"""Divergences between the student's and the teacher's next-token distributions."""

import jax
import jax.numpy as jnp

from opd_jax.ops.distribution import LOGPROB_FLOOR, at_least, floored, total


def renormalised(logits: jax.Array, valid: jax.Array) -> jax.Array:
    """Float32 log-probabilities among the `valid` entries. The others get the floor."""
    # The lowest finite number stands for -inf, so that a set of forbidden tokens gives no NaN.
    lowest = jnp.finfo(jnp.float32).min
    logits = at_least(logits.astype(jnp.float32), lowest / 4)
    logprobs = jax.nn.log_softmax(jnp.where(valid, logits, lowest / 2))
    return jnp.where(valid, floored(logprobs), LOGPROB_FLOOR)


def kl(log_a: jax.Array, log_b: jax.Array) -> jax.Array:
    """`sum a log(a / b)` over the last axis."""
    return total(jnp.exp(log_a) * (log_a - log_b))


def never_negative(divergence: jax.Array) -> jax.Array:
    """Rounding can leave nearly equal models just below 0. Lifts the value, keeps the gradient."""
    return divergence - jax.lax.stop_gradient(jnp.minimum(divergence, 0))


def reverse_kl(
    *, student_logits: jax.Array, teacher_logits: jax.Array, valid: jax.Array
) -> jax.Array:
    """`sum p log(p / q)` over the last axis, with both models renormalised on the `valid` entries.

    On the teacher's K likeliest tokens this is the `topk` objective; on the whole vocabulary it is
    the exact reverse KL. Computed in float32, unreduced, differentiable in the student's logits.

    Kept for callers outside opd_jax. The step uses the objectives in `builtin`.
    """
    log_q = jax.lax.stop_gradient(renormalised(teacher_logits, valid))
    return never_negative(kl(renormalised(student_logits, valid), log_q))

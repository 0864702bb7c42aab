"""Divergences between the student's and the teacher's next-token distributions."""

import jax
import jax.numpy as jnp

# A token that one model forbids then costs much, but not infinitely much.
LOGPROB_FLOOR = -1e4


def _logprobs(logits: jax.Array, valid: jax.Array) -> jax.Array:
    # The lowest finite number stands for -inf, so that a set of forbidden tokens gives no NaN.
    lowest = jnp.finfo(jnp.float32).min
    logits = jnp.maximum(logits.astype(jnp.float32), lowest / 4)
    return jnp.maximum(jax.nn.log_softmax(jnp.where(valid, logits, lowest / 2)), LOGPROB_FLOOR)


def reverse_kl(
    *, student_logits: jax.Array, teacher_logits: jax.Array, valid: jax.Array
) -> jax.Array:
    """`sum p log(p / q)` over the last axis, with both models renormalised on the `valid` entries.

    On the teacher's K likeliest tokens this is the `topk` objective; on the whole vocabulary it is
    the exact reverse KL. Computed in float32, unreduced, differentiable in the student's logits.
    """
    log_p = _logprobs(student_logits, valid)
    log_q = jax.lax.stop_gradient(_logprobs(teacher_logits, valid))
    kl = (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
    # Rounding can leave nearly equal models just below 0. Lift the value and keep the gradient.
    return kl - jax.lax.stop_gradient(jnp.minimum(kl, 0))

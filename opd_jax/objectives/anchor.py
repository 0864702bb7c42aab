"""An AD-OPSD-style target: the teacher, mixed with the student as it began."""

import jax
import jax.numpy as jnp

from opd_jax.objectives.inputs import nan_where_any
from opd_jax.ops.distribution import Distribution, floored


def weight(*, log_p: jax.Array, log_q: jax.Array, temperature: float) -> jax.Array:
    """`U = sigmoid(p r / temperature)` where the teacher suppresses the sampled token, else 0."""
    ratio = floored(log_p) - floored(log_q)
    return jnp.where(ratio <= 0, 0, jax.nn.sigmoid(jnp.exp(log_p) * ratio / temperature))


def mixture(teacher: Distribution, anchor: Distribution, weight_M: jax.Array) -> Distribution:
    """`U anchor + (1 - U) teacher`. The heads may be padded differently."""
    size = teacher.logits_MV.shape[1]
    anchor_MV = anchor.logprobs_MV[:, :size]
    anchor_MV = jnp.pad(
        anchor_MV, [(0, 0), (0, size - anchor_MV.shape[1])], constant_values=-jnp.inf
    )
    logprobs_MV = jnp.logaddexp(
        jnp.log(weight_M)[:, None] + anchor_MV, jnp.log1p(-weight_M)[:, None] + teacher.logprobs_MV
    )
    # It is normalised already, but a distribution's normaliser has to be NaN if any logit is.
    return Distribution(
        logprobs_MV, nan_where_any(teacher.normaliser_M, anchor.normaliser_M, weight_M)
    )

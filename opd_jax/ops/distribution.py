"""A next-token distribution at a few positions, and what can be read from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.ops import topk

# A token that one model forbids then costs much, but not infinitely much.
LOGPROB_FLOOR = -1e4
# Stands for the logarithm of no mass at all, which as -inf would turn differences into NaN.
NO_MASS = -1e30


def at_least(values: jax.Array, lowest: float) -> jax.Array:
    """Raises values to `lowest`, and keeps NaN, which a compiled `jnp.maximum` can drop."""
    return jnp.where(values < lowest, lowest, values)


def floored(logprobs: jax.Array) -> jax.Array:
    return at_least(logprobs, LOGPROB_FLOOR)


def total(values_V: jax.Array) -> jax.Array:
    """The sum over the last axis, by blocks: one long sum is several times slower on a CPU."""
    if values_V.shape[-1] <= topk.BLOCK:
        return values_V.sum(-1)
    return jax.lax.optimization_barrier(topk.in_blocks(values_V, 0.0).sum(-1)).sum(-1)


@jax.custom_jvp
def logsumexp(logits_V: jax.Array) -> jax.Array:
    """It is finite, with its gradient, even if every logit is -inf. Any NaN or +inf gives NaN."""
    # All in the shape that top-K reads too, so that one copy of the logits serves both.
    blocks = topk.in_blocks(logits_V, -jnp.inf)
    largest = jnp.maximum(blocks.max(-1).max(-1), NO_MASS)
    block_mass = jax.lax.optimization_barrier(jnp.exp(blocks - largest[..., None, None]).sum(-1))
    return largest + jnp.log(at_least(block_mass.sum(-1), 1))


@logsumexp.defjvp
def _logsumexp_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    normaliser = logsumexp(*primals)
    return normaliser, (jnp.exp(primals[0] - normaliser[..., None]) * tangents[0]).sum(-1)


class Distribution(NamedTuple):
    """Float32 logits of M positions. -inf marks what cannot be drawn."""

    logits_MV: jax.Array
    normaliser_M: jax.Array

    @classmethod
    def of(cls, logits_MV: jax.Array) -> "Distribution":
        return cls(logits_MV, logsumexp(logits_MV))

    @property
    def logprobs_MV(self) -> jax.Array:
        return self.logits_MV - self.normaliser_M[:, None]

    @property
    def floored_MV(self) -> jax.Array:
        """This is `floored(logprobs_MV)` with no select, which on a CPU would take 40% longer."""
        nans_M = jnp.where(jnp.isnan(self.normaliser_M), jnp.nan, 0.0)
        return jnp.maximum(self.logprobs_MV, LOGPROB_FLOOR) + nans_M[:, None]

    def at(self, ids_MK: jax.Array) -> jax.Array:
        logits_MK = jnp.take_along_axis(self.logits_MV, ids_MK, axis=-1, mode="clip")
        return logits_MK - self.normaliser_M[:, None]

    def at_token(self, ids_M: jax.Array) -> jax.Array:
        return self.at(ids_M[:, None])[:, 0]

    def entropy(self) -> jax.Array:
        logprobs_MV = self.floored_MV
        return -total(jnp.exp(logprobs_MV) * logprobs_MV)

    def outside(self, ids_MK: jax.Array, valid_MK: jax.Array) -> jax.Array:
        """The log of the other tokens' mass. `1 - sum` would round a sharp model's away."""
        positions, size = self.logits_MV.shape
        places = jnp.arange(positions)[:, None], jnp.where(valid_MK, ids_MK, size)
        inside_MV = jnp.zeros((positions, size), bool).at[places].set(True, mode="drop")
        return logsumexp(jnp.where(inside_MV, -jnp.inf, self.logits_MV)) - self.normaliser_M

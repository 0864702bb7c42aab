"""The output head, a chunk of positions at a time: no [batch, time, vocabulary] array exists."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.ops import chunks, linear, topk
from opd_jax.types import Targets

# Positions that one device projects onto the vocabulary at once.
CHUNK_TOKENS = 256


class Head(NamedTuple):
    weight_VD: jax.Array
    # Heads are often padded past the tokenizer's last id. Those rows take no probability.
    is_token_V: jax.Array


def make_head(weight_VD: jax.Array, is_token_V: jax.Array, dtype: jnp.dtype) -> Head:
    """Casts and gathers the head once, ahead of the loops that read it."""
    size = len(weight_VD)
    is_token_V = jnp.pad(is_token_V, (0, size - len(is_token_V)))
    return Head(sharding.constrain(weight_VD.astype(dtype), "vocabulary", None), is_token_V)


def logits(head: Head, hidden_D: jax.Array) -> jax.Array:
    """Float32 logits of all tokens. For a few positions only."""
    raw_V = linear.project(hidden_D, head.weight_VD, jnp.float32)
    return jnp.where(head.is_token_V, raw_V, -jnp.inf)


def chunk_length(hidden_BTD: jax.Array) -> int:
    """How many positions of each row make a chunk."""
    return CHUNK_TOKENS * sharding.row_shards() // len(hidden_BTD)


def _pick(values_V: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values_V, ids[..., None], axis=-1, mode="clip")[..., 0]


def _normaliser(logits_V: jax.Array, largest: jax.Array) -> jax.Array:
    """`logsumexp`, by blocks: one long sum is several times slower on a CPU."""
    blocks = topk.in_blocks(logits_V, -jnp.inf)
    block_mass = jax.lax.optimization_barrier(jnp.exp(blocks - largest[..., None, None]).sum(-1))
    return largest + jnp.log(block_mass.sum(-1))


def top_targets(
    head: Head, hidden_BTD: jax.Array, ids_BT: jax.Array, *, k: int, temperature: float
) -> Targets:
    """The K likeliest tokens at each position, and the log-probability of `ids_BT`."""

    def chunk_targets(hidden_BCD: jax.Array, ids_BC: jax.Array) -> Targets:
        logits_BV = logits(head, hidden_BCD.reshape(ids_BC.size, -1)) / temperature
        top_BK, top_ids_BK = topk.top_k(logits_BV, k)
        normaliser_B = _normaliser(logits_BV, largest=top_BK[:, 0])
        sampled_B = _pick(logits_BV, ids_BC.ravel())
        targets = Targets(
            support_ids_TK=top_ids_BK,
            support_logprobs_TK=top_BK - normaliser_B[:, None],
            sampled_logprobs_T=sampled_B - normaliser_B,
        )
        return jax.tree.map(lambda flat: flat.reshape(*ids_BC.shape, *flat.shape[1:]), targets)

    return chunks.map_time(chunk_targets, hidden_BTD, ids_BT, limit=chunk_length(hidden_BTD))


def token_logprobs(
    head: Head, hidden_BTD: jax.Array, ids_BT: jax.Array, *, temperature: float
) -> jax.Array:
    def chunk_logprobs(hidden_BCD: jax.Array, ids_BC: jax.Array) -> jax.Array:
        return _pick(jax.nn.log_softmax(logits(head, hidden_BCD) / temperature), ids_BC)

    return chunks.map_time(chunk_logprobs, hidden_BTD, ids_BT, limit=chunk_length(hidden_BTD))


@jax.custom_vjp
def support_logits(weight_VD: jax.Array, hidden_BTD: jax.Array, ids_BTK: jax.Array) -> jax.Array:
    """Float32 logits of K tokens a position, from those rows of the head alone.

    The gathered rows are nearly as large as the full logits, so both passes work in chunks.
    """

    def chunk_logits(hidden_BCD: jax.Array, ids_BCK: jax.Array) -> jax.Array:
        rows_BCKD = _rows(weight_VD, ids_BCK, hidden_BCD.dtype)
        return jnp.einsum(
            "bckd,bcd->bck", rows_BCKD, hidden_BCD, preferred_element_type=jnp.float32
        )

    return chunks.map_time(chunk_logits, hidden_BTD, ids_BTK, limit=chunk_length(hidden_BTD))


def _rows(weight_VD: jax.Array, ids: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return jnp.take(weight_VD, ids, axis=0, mode="clip").astype(dtype)


_Inputs = tuple[jax.Array, jax.Array, jax.Array]


def _support_logits_forward(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return support_logits(*inputs), inputs


def _support_logits_backward(
    inputs: _Inputs, cotangent_BTK: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    weight_VD, hidden_BTD, ids_BTK = inputs
    length = hidden_BTD.shape[1]
    size = chunks.even_size(length, chunk_length(hidden_BTD))

    def chunk_gradients(
        weight_gradient_VD: jax.Array, chunk: _Inputs
    ) -> tuple[jax.Array, jax.Array]:
        hidden_BCD, ids_BCK, cotangent_BCK = chunk
        rows_BCKD = _rows(weight_VD, ids_BCK, hidden_BCD.dtype).astype(jnp.float32)
        row_gradients_BCKD = cotangent_BCK[..., None] * hidden_BCD[:, :, None]
        return (
            weight_gradient_VD.at[ids_BCK].add(row_gradients_BCKD, mode="clip"),
            jnp.einsum("bck,bckd->bcd", cotangent_BCK, rows_BCKD).astype(hidden_BCD.dtype),
        )

    weight_gradient_VD, hidden_gradients = jax.lax.scan(
        chunk_gradients,
        jnp.zeros(weight_VD.shape, jnp.float32),
        jax.tree.map(lambda x: chunks.split_time(x, size), (hidden_BTD, ids_BTK, cotangent_BTK)),
    )
    hidden_gradient_BTD = chunks.join_time(hidden_gradients, length)
    return weight_gradient_VD.astype(weight_VD.dtype), hidden_gradient_BTD, None


support_logits.defvjp(_support_logits_forward, _support_logits_backward)

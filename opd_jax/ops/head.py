"""The output head, a chunk of positions at a time: no [batch, time, vocabulary] array exists."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.ops import linear

# In an update, the logits that one device holds at once, whatever the vocabulary's size. A wide
# head gets more, so that a chunk's products outweigh reading and writing the head's gradient.
_CHUNK_LOGITS, _CHUNK_LOGITS_PER_WIDTH = 2**24, 2**15


class MergedStops(NamedTuple):
    """Stop tokens that count as one event, which takes the id of the first."""

    ids_E: jax.Array
    weight_ED: jax.Array


class Head(NamedTuple):
    weight_VD: jax.Array
    # Heads are often padded past the tokenizer's last id. Those rows take no probability.
    is_token_V: jax.Array
    stops: MergedStops | None = None


def make_head(
    weight_VD: jax.Array, is_token_V: jax.Array, dtype: jnp.dtype, stops_E: jax.Array | None = None
) -> Head:
    """Casts and gathers the head once, ahead of the loops that read it."""
    is_token_V = jnp.pad(is_token_V, (0, len(weight_VD) - len(is_token_V)))
    weight_VD = sharding.constrain(weight_VD.astype(dtype), "vocabulary", None)
    if stops_E is None:
        return Head(weight_VD, is_token_V)
    is_token_V = is_token_V.at[stops_E[1:]].set(False)
    return Head(weight_VD, is_token_V, MergedStops(stops_E, weight_VD[stops_E]))


def logits(head: Head, hidden_D: jax.Array, temperature: float = 1.0) -> jax.Array:
    """Float32 logits of all tokens. For a few positions only."""
    raw_V = linear.project(hidden_D, head.weight_VD, jnp.float32)
    ids_V = jnp.arange(len(head.weight_VD))
    logits_V = finish(head, raw_V, ids_V, stop_products(head, hidden_D), temperature)
    return jnp.where(head.is_token_V, logits_V, -jnp.inf)


def stop_products(head: Head, hidden_D: jax.Array) -> jax.Array | None:
    return head.stops and linear.project(hidden_D, head.stops.weight_ED, jnp.float32)


def finish(
    head: Head, raw_K: jax.Array, ids_K: jax.Array, stops_E: jax.Array | None, temperature: float
) -> jax.Array:
    """The logits of `ids_K`, from the products of their rows and of the merged stop tokens'."""
    if head.stops is None or stops_E is None:
        return raw_K / temperature
    event = jax.nn.logsumexp(stops_E / temperature, axis=-1, keepdims=True)
    return jnp.where(ids_K == head.stops.ids_E[0], event, raw_K / temperature)


def event_ids(head: Head, ids: jax.Array) -> jax.Array:
    """`ids`, with each merged stop token replaced by the event's id."""
    if head.stops is None:
        return ids
    return jnp.where((ids[..., None] == head.stops.ids_E).any(-1), head.stops.ids_E[0], ids)


def update_chunk_length(head: Head) -> int:
    """Returns a device's positions in a chunk of an update that needs all of `head`'s logits."""
    size, width = head.weight_VD.shape
    return max(_CHUNK_LOGITS, _CHUNK_LOGITS_PER_WIDTH * width) // size


def gathered_products(weight_VD: jax.Array, hidden_MD: jax.Array, ids_MK: jax.Array) -> jax.Array:
    """Float32 products with K rows of the head a position. For a few positions only."""
    rows_MKD = jnp.take(weight_VD, ids_MK, axis=0, mode="clip").astype(hidden_MD.dtype)
    return jnp.einsum("mkd,md->mk", rows_MKD, hidden_MD, preferred_element_type=jnp.float32)


@contextlib.contextmanager
def summing_by_shard(weight_sum_VD: jax.Ref | None, all_rows: bool) -> Iterator[jax.Ref | None]:
    """Yields the sum for `backward`, which for `all_rows` has a part for each shard of rows.

    Those are added up at the end. Otherwise the devices would exchange the head's whole gradient
    for every chunk.
    """
    if (shards := sharding.row_shards()) == 1 or weight_sum_VD is None or not all_rows:
        yield weight_sum_VD
        return
    parts = jax.new_ref(_by_shard(jnp.zeros((shards, *weight_sum_VD.shape), weight_sum_VD.dtype)))
    yield parts
    total_VD = sharding.constrain(jax.freeze(parts).sum(0), "vocabulary", "width")
    weight_sum_VD[...] = weight_sum_VD[...] + total_VD


def _by_shard(parts: jax.Array) -> jax.Array:
    return sharding.constrain(parts, "rows", "vocabulary")


def backward(
    weight_VD: jax.Array,
    weight_sum_VD: jax.Ref | None,
    hidden_MD: jax.Array,
    cotangent_MK: jax.Array,
    ids_MK: jax.Array | None = None,
) -> jax.Array:
    """The backward pass of the products with rows `ids_MK`, or with all rows.

    Adds the head's gradient into `weight_sum_VD` in place, unless the head is frozen and has none.
    Returns the hidden states', in float32.
    """
    if ids_MK is None:
        cotangent_MK = cotangent_MK.astype(hidden_MD.dtype)
    arrays = hidden_MD, cotangent_MK, ids_MK
    if weight_sum_VD is not None and weight_sum_VD.ndim == 2:
        # Every device gets all positions, which are few, and adds them into its own part.
        gathered = (
            sharding.constrain(hidden_MD, None, "width"),
            sharding.constrain(cotangent_MK, None, "vocabulary" if ids_MK is None else None),
            sharding.everywhere(ids_MK),
        )
        weight_sum_VD[...] = sharding.constrain(
            _add_gradient(weight_sum_VD[...], *gathered), "vocabulary", "width"
        )
    elif weight_sum_VD is not None:
        shards = weight_sum_VD.shape[0]
        parts = jax.tree.map(lambda x: x.reshape(shards, -1, x.shape[1]), arrays)
        weight_sum_VD[...] = _by_shard(jax.vmap(_add_gradient)(weight_sum_VD[...], *parts))
    if ids_MK is None:
        return jnp.matmul(cotangent_MK, weight_VD, preferred_element_type=jnp.float32)
    rows_MKD = jnp.take(weight_VD, ids_MK, axis=0, mode="clip").astype(jnp.float32)
    return jnp.einsum("mk,mkd->md", cotangent_MK, rows_MKD)


def _add_gradient(
    sum_VD: jax.Array, hidden_MD: jax.Array, cotangent_MK: jax.Array, ids_MK: jax.Array | None
) -> jax.Array:
    if ids_MK is None:
        return linear.add_gradient(sum_VD, cotangent_MK, hidden_MD)
    return sum_VD.at[ids_MK].add(cotangent_MK[..., None] * hidden_MD[:, None], mode="clip")

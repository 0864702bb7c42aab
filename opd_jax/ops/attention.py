"""Grouped-query attention whose memory is linear in the length.

Every kernel takes queries that are already divided by the root of their width.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from opd_jax import sharding
from opd_jax.ops import backends, chunks, cudnn

QUERY_BLOCK = 256
# For rematerialisation policies.
OUTPUT_NAME = "attention"


def attend(
    queries_BTQH: jax.Array, keys_BNSH: jax.Array, values_BNSH: jax.Array, visible_BTS: jax.Array
) -> jax.Array:
    """Plain attention, with the softmax in float32. Every query must see at least one key."""
    rows, length, heads, width = queries_BTQH.shape
    kv_heads = keys_BNSH.shape[1]
    # The query heads that share a key head become more rows of one matrix product.
    queries = queries_BTQH.swapaxes(1, 2).reshape(rows, kv_heads, -1, width)
    scores = jnp.einsum("bnth,bnsh->bnts", queries, keys_BNSH, preferred_element_type=jnp.float32)
    visible = jnp.tile(visible_BTS, (1, heads // kv_heads, 1))[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    mixed = jnp.einsum("bnts,bnsh->bnth", weights.astype(values_BNSH.dtype), values_BNSH)
    return mixed.reshape(rows, heads, length, width).swapaxes(1, 2)


def attend_causally(
    queries_BTQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    prefix_lengths_B: jax.Array,
) -> jax.Array:
    """Each query sees its row's prefix, and the row's own positions up to itself.

    The keys are a right-padded prefix, which may be empty, followed by the queries' own T keys.
    """
    arrays = queries_BTQH, keys_BNSH, values_BNSH, prefix_lengths_B
    kernel = backends.for_sequences(queries_BTQH.dtype, queries_BTQH.shape[-1])
    if kernel == "plain":
        return in_blocks(*arrays)
    fused: Callable[..., jax.Array] = _by_cudnn_if_it_accepts
    if kernel == "splash":
        from opd_jax.ops import splash  # Pallas takes a second to import.

        fused = functools.partial(splash.attend, residual_name=OUTPUT_NAME)
    if mesh := sharding.current():
        # Query heads are split only as far as the key heads that they share can be.
        rows, heads = sharding.partition(mesh, keys_BNSH.shape, ("rows", "heads"))
        queries, keys = jax.P(rows, None, heads), jax.P(rows, heads)
        fused = jax.shard_map(
            fused, in_specs=(queries, keys, keys, jax.P(rows)), out_specs=queries, check_vma=False
        )
    return fused(*arrays)


def _by_cudnn_if_it_accepts(*arrays: jax.Array) -> jax.Array:
    return cudnn.attend(*arrays) if cudnn.accepts(*arrays[:2]) else in_blocks(*arrays)


def in_blocks(
    queries_BTQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    prefix_lengths_B: jax.Array,
) -> jax.Array:
    """This is `attend_causally` in plain XLA, a block of queries at a time."""
    rows, length = queries_BTQH.shape[:2]
    key_index_S = jnp.arange(keys_BNSH.shape[2])
    own_index_S = key_index_S - (len(key_index_S) - length)
    in_prefix_BS = key_index_S < prefix_lengths_B[:, None]

    def attend_block(queries_BCQH: jax.Array, index_BC: jax.Array) -> jax.Array:
        earlier_BCS = (own_index_S >= 0) & (own_index_S <= index_BC[..., None])
        return attend(queries_BCQH, keys_BNSH, values_BNSH, in_prefix_BS[:, None] | earlier_BCS)

    # Keeping every block's weights for the backward pass would take quadratic memory.
    block = jax.checkpoint(attend_block) if length > QUERY_BLOCK else attend_block
    index_BT = jnp.broadcast_to(jnp.arange(length), (rows, length))
    mixed_BTQH = chunks.map_time(block, queries_BTQH, index_BT, limit=QUERY_BLOCK)
    return checkpoint_name(mixed_BTQH, OUTPUT_NAME)

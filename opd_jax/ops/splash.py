"""This is `attention.attend_causally` on one device, by the TPU's splash kernel."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from opd_jax import sharding
from opd_jax.ops import chunks

_LANES = 128


def block_size(length: int) -> int:
    """The largest block that pads `length` by at most an eighth."""
    return next((size for size in (1024, 512, 256) if -length % size <= length / 8), _LANES)


def attend(
    queries_BTQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    prefix_lengths_B: jax.Array,
    residual_name: str | None = None,
) -> jax.Array:
    """A causal mask that is offset by the prefix, whose padding is a segment of its own."""
    rows, length, heads, _ = queries_BTQH.shape
    index_S = jnp.arange(keys_BNSH.shape[2])
    offset = len(index_S) - length
    query_block, key_block = block_size(length), block_size(len(index_S))
    is_real_BS = (index_S < prefix_lengths_B[:, None]) | (index_S >= offset)

    queries_BQTH = chunks.padded(queries_BTQH.swapaxes(1, 2), 2, query_block)
    keys_BNSH, values_BNSH = (chunks.padded(x, 2, key_block) for x in (keys_BNSH, values_BNSH))
    segments = splash_attention.SegmentIds(
        q=jnp.ones((rows, queries_BQTH.shape[2]), jnp.int32),
        kv=chunks.padded(is_real_BS.astype(jnp.int32), 1, key_block, value=1),
    )
    mask = splash_attention.CausalMask((queries_BQTH.shape[2], keys_BNSH.shape[2]), offset)
    # A block of scores this wide fits the on-chip memory of every generation.
    at_once = min(key_block, 512)
    kernel = splash_attention.make_splash_mha_single_device(
        splash_attention.MultiHeadMask([mask] * heads),
        block_sizes=splash_attention.BlockSizes(
            block_q=query_block,
            block_kv=key_block,
            block_kv_compute=at_once,
            block_q_dkv=query_block,
            block_kv_dkv=key_block,
            block_kv_dkv_compute=at_once,
            block_q_dq=query_block,
            block_kv_dq=at_once,
        ),
        residual_checkpoint_name=residual_name,
        interpret=sharding.platform() != "tpu",
    )
    mixed_BQTH = jax.vmap(kernel)(
        queries_BQTH, keys_BNSH, values_BNSH, segments if offset else None
    )
    return mixed_BQTH[:, :, :length].swapaxes(1, 2)

"""A KV cache for all layers, [N, L, slots, S, H], of which a TPU reads each slot's live part."""

import contextlib

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

from opd_jax import sharding
from opd_jax.ops import chunks

AXES = ("heads", None, "rows")

_LANES = 128


def shape(layers: int, slots: int, kv_heads: int, length: int, width: int) -> tuple[int, ...]:
    """Whole pages, of heads as wide as the kernel needs."""
    length += -length % (1024 if length > 4096 else 256)
    return kv_heads, layers, slots, length, width + -width % _LANES


def widen(array_H: jax.Array) -> jax.Array:
    return chunks.padded(array_H, -1, _LANES)


def write_and_attend(
    stored: tuple[jax.Array, jax.Array],
    new_BNH: tuple[jax.Array, jax.Array],
    queries_BQH: jax.Array,
    layer: jax.Array,
    positions_B: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Stores each slot's new key and value at its position, and attends up to there."""
    if (mesh := sharding.current()) is None:
        return _on_one_device(stored, new_BNH, queries_BQH, layer, positions_B)
    cache = sharding.partition(mesh, stored[0].shape, AXES)
    heads, slots = cache[0], cache[2]
    token = jax.P(slots, heads)
    return jax.shard_map(
        _on_one_device,
        in_specs=(cache, token, token, jax.P(), jax.P(slots)),
        out_specs=(token, cache),
        check_vma=False,
    )(stored, new_BNH, queries_BQH, layer, positions_B)


def _on_one_device(
    stored: tuple[jax.Array, jax.Array],
    new_BNH: tuple[jax.Array, jax.Array],
    queries_BQH: jax.Array,
    layer: jax.Array,
    positions_B: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    whole = kv_heads, layers, slots, length, width = stored[0].shape
    sequence_B = layer * slots + jnp.arange(slots)
    # As rows of a matrix. For a scatter over several axes, XLA would copy the cache to move them.
    rows_BN = (jnp.arange(kv_heads) * layers * slots + sequence_B[:, None]) * length
    keys, values = (
        old.reshape(-1, width)
        .at[rows_BN + positions_B[:, None]]
        .set(widen(new), unique_indices=True, mode="promise_in_bounds")
        for old, new in zip(stored, new_BNH, strict=True)
    )
    page = 256 if length % 1024 else 1024
    pages_BJ = sequence_B[:, None] * (length // page) + jnp.arange(length // page)
    is_tpu = sharding.platform() == "tpu"
    with contextlib.nullcontext() if is_tpu else pallas_tpu.force_tpu_interpret_mode(True):  # type: ignore[arg-type]
        mixed_BQH = paged_attention(
            widen(queries_BQH.astype(jnp.float32)),
            keys.reshape(kv_heads, -1, page, width),
            values.reshape(kv_heads, -1, page, width),
            positions_B + 1,
            pages_BJ,
            pages_per_compute_block=1,
        )
    mixed_BQH = mixed_BQH[..., : queries_BQH.shape[-1]].astype(queries_BQH.dtype)
    return mixed_BQH, (keys.reshape(whole), values.reshape(whole))

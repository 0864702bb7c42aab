"""Exact top-K without sorting the vocabulary."""

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.ops import chunks

BLOCK = 128


def in_blocks(values_V: jax.Array, fill: float) -> jax.Array:
    """[..., V] to [..., blocks, BLOCK]."""
    return chunks.padded(values_V, -1, BLOCK, fill).reshape(*values_V.shape[:-1], -1, BLOCK)


def _direct_top_k(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    values_K, ids_K = jax.lax.top_k(values, k)
    # If a caller's slice merges with this, XLA no longer recognises it, and sorts.
    return jax.lax.optimization_barrier(values_K), ids_K


def top_k(values_V: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The K largest values in falling order, and their indices. Ties go to the lower index.

    The K largest all lie in the K blocks with the largest maxima, so only those are searched.
    Pass a matrix where speed matters: on a CPU, XLA sorts arrays of any other rank.
    """
    *leading, size = values_V.shape
    if size <= k * BLOCK:
        return _direct_top_k(values_V, min(k, size))
    blocks = in_blocks(values_V, -jnp.inf)
    # In the vocabulary's order, so that ties break as they would without blocks.
    best_blocks_K = jnp.sort(_direct_top_k(blocks.max(-1), k)[1], axis=-1)
    candidates = jnp.take_along_axis(blocks, best_blocks_K[..., None], axis=-2, mode="clip")
    values_K, places_K = _direct_top_k(candidates.reshape(*leading, k * BLOCK), k)
    block_K = jnp.take_along_axis(best_blocks_K, places_K // BLOCK, axis=-1, mode="clip")
    return values_K, block_K * BLOCK + places_K % BLOCK


def sharded_top_k(values_MV: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`top_k` on the current mesh. Each shard of the vocabulary sends the others its K best."""
    if (mesh := sharding.current()) is None:
        return top_k(values_MV, k)
    rows, shards = sharding.partition(mesh, values_MV.shape, ("rows", "vocabulary"))

    def on_shard(part_MV: jax.Array) -> tuple[jax.Array, jax.Array]:
        values_MK, ids_MK = top_k(part_MV, k)
        if part_MV.shape[1] == values_MV.shape[1]:
            return values_MK, ids_MK
        ids_MK += jax.lax.axis_index(shards) * part_MV.shape[1]
        values_MJ, ids_MJ = jax.lax.all_gather((values_MK, ids_MK), shards, axis=1, tiled=True)
        values_MK, places_MK = top_k(values_MJ, k)
        return values_MK, jnp.take_along_axis(ids_MJ, places_MK, axis=-1, mode="clip")

    return jax.shard_map(
        on_shard, in_specs=jax.P(rows, shards), out_specs=jax.P(rows), check_vma=False
    )(values_MV)

"""This is grouped-query attention over whole sequences, with memory that is linear in their length.

A mask is one number for each key, `last`: the queries from the key's own position to that one see
it. So a response's keys are seen by the rest of that response, and a prompt's by all that continue
it. A `Window` narrows that by position, which in a pack is not a key's index. Every kernel takes
queries that are already scaled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from opd_jax import sharding
from opd_jax.ops import backends, chunks, cudnn
from opd_jax.types import Window

# For rematerialisation policies.
OUTPUT_NAME = "attention"
# A sequence of up to so many blocks is not worth a loop.
_FEW_BLOCKS = 3


def attend(
    queries_BSQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    last_BS: jax.Array | None,
    window: Window | None,
) -> jax.Array:
    """Attends causally within what `last_BS` allows. With None, each row is one sequence."""
    kernel: Callable[..., jax.Array] = plain
    name = backends.for_sequences(queries_BSQH.dtype, queries_BSQH.shape[-1])
    if name == "cudnn":
        kernel = _by_cudnn_if_it_accepts
    elif name == "splash":
        from opd_jax.ops import splash  # Pallas takes a second to import.

        kernel = splash.attend
    if mesh := sharding.current():
        # Query heads are split only as far as the key heads that they share can be.
        rows, heads = sharding.partition(mesh, keys_BNSH.shape, ("rows", "heads"))
        queries, keys = jax.P(rows, None, heads), jax.P(rows, heads)
        kernel = jax.shard_map(
            kernel,
            in_specs=(queries, keys, keys, jax.P(rows), jax.P(rows)),
            out_specs=queries,
            check_vma=False,
        )
    return checkpoint_name(
        kernel(queries_BSQH, keys_BNSH, values_BNSH, last_BS, window), OUTPUT_NAME
    )


def _by_cudnn_if_it_accepts(*arrays: Any) -> jax.Array:
    return (cudnn.attend if cudnn.accepts(cudnn.gradient, *arrays) else plain)(*arrays)


def plain(
    queries_BSQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    last_BS: jax.Array | None,
    window: Window | None,
) -> jax.Array:
    """This is `attend` in plain XLA. It skips the pairs of blocks in which no query sees a key."""
    (rows, length, heads, width), kv_heads = queries_BSQH.shape, keys_BNSH.shape[1]
    block = backends.sizes().attention_block
    block = length if length <= _FEW_BLOCKS * block else block
    last_BS = jnp.full((rows, length), length - 1) if last_BS is None else last_BS
    last_BS = jnp.maximum(chunks.padded(last_BS, 1, block), jnp.arange(length + -length % block))

    # The query heads that share a key head become more rows of one matrix product.
    queries = chunks.padded(queries_BSQH, 1, block).reshape(
        rows, -1, block, kv_heads, heads // kv_heads, width
    )
    queries = queries.transpose(0, 1, 3, 4, 2, 5).reshape(
        rows, -1, kv_heads, heads // kv_heads * block, width
    )
    keys, values = (
        chunks.padded(x, 2, block).reshape(rows, kv_heads, -1, block, width).swapaxes(1, 2)
        for x in (keys_BNSH, values_BNSH)
    )
    mask = jax.tree.map(
        lambda x_BS: chunks.padded(x_BS, 1, block).reshape(rows, -1, block), _Mask(last_BS, window)
    )
    arrays = queries, keys, values, mask
    if block == length:
        mixed = jax.vmap(_one_block)(*arrays)
    else:
        mixed = (
            jax.lax.map(lambda row: _in_blocks(*row), arrays)
            if rows > 1
            else _in_blocks(*jax.tree.map(lambda x: x[0], arrays))
        )
    mixed = mixed.reshape(rows, -1, heads, block, width).swapaxes(2, 3)
    return mixed.reshape(rows, -1, heads, width)[:, :length]


# Below, J counts blocks, C the keys of a block, and M its queries of all heads that share a key.


class _Mask(NamedTuple):
    last_JC: jax.Array
    window_JC: Window | None


def _scores(
    queries_NMH: jax.Array,
    keys_JNCH: jax.Array,
    mask: _Mask,
    i: jax.Array | int,
    j: jax.Array | int,
) -> jax.Array:
    """Returns block i's float32 scores with block j, and -inf where a query does not see a key."""
    (last_JC, window), block = mask, mask.last_JC.shape[1]
    place_M1 = jnp.arange(queries_NMH.shape[1])[:, None] % block
    query_M1 = i * block + place_M1
    visible_MC = (j * block + jnp.arange(block) <= query_M1) & (query_M1 <= last_JC[j])
    if window:
        visible_MC &= window.positions_BS[i][place_M1] <= window.reach_BS[j]
    return jnp.where(visible_MC, _product("nmh,nch->nmc", queries_NMH, keys_JNCH[j]), -jnp.inf)


def _product(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.einsum(formula, left.astype(right.dtype), right, preferred_element_type=jnp.float32)


def _one_block(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: _Mask) -> jax.Array:
    weights_NMC = jax.nn.softmax(_scores(queries[0], keys, mask, 0, 0))
    return _product("nmc,nch->nmh", weights_NMC, values[0]).astype(values.dtype)


def _visits(mask: _Mask) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each block of queries, its blocks of keys from its own backwards, and their count."""
    (last_JC, window), index_J = mask, jnp.arange(len(mask.last_JC))
    is_seen_JJ = (index_J <= index_J[:, None]) & (
        last_JC.max(1) // last_JC.shape[1] >= index_J[:, None]
    )
    if window:
        is_seen_JJ &= window.positions_BS.min(1, keepdims=True) <= window.reach_BS.max(1)
    return index_J, jnp.argsort(jnp.where(is_seen_JJ, -index_J, 1)), is_seen_JJ.sum(1)


@jax.custom_vjp
def _in_blocks(
    queries_JNMH: jax.Array, keys: jax.Array, values: jax.Array, mask: _Mask
) -> jax.Array:
    return _forward(queries_JNMH, keys, values, mask)[0]


def _forward(
    queries_JNMH: jax.Array, keys: jax.Array, values: jax.Array, mask: _Mask
) -> tuple[jax.Array, tuple[Any, ...]]:
    def of_queries(block: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        queries_NMH, i, seen_J, count = block

        def add(visit: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            (peak_NM1, total_NM1, mixed_NMH), j = sums, seen_J[visit]
            scores_NMC = _scores(queries_NMH, keys, mask, i, j)
            # A query sees itself in the first block that it visits, so this is finite.
            higher_NM1 = jnp.maximum(peak_NM1, scores_NMC.max(-1, keepdims=True))
            weights_NMC, kept_NM1 = jnp.exp(scores_NMC - higher_NM1), jnp.exp(peak_NM1 - higher_NM1)
            total_NM1 = total_NM1 * kept_NM1 + weights_NMC.sum(-1, keepdims=True)
            return (
                higher_NM1,
                total_NM1,
                mixed_NMH * kept_NM1 + _product("nmc,nch->nmh", weights_NMC, values[j]),
            )

        zeros_NMH = jnp.zeros(queries_NMH.shape, jnp.float32)
        first = zeros_NMH[..., :1] - jnp.inf, zeros_NMH[..., :1], zeros_NMH
        peak_NM1, total_NM1, mixed_NMH = jax.lax.fori_loop(0, count, add, first)
        return (mixed_NMH / total_NM1).astype(values.dtype), peak_NM1 + jnp.log(total_NM1)

    results = jax.lax.map(of_queries, (queries_JNMH, *_visits(mask)))
    mixed_JNMH, normalisers_JNM1 = map(
        functools.partial(checkpoint_name, name=OUTPUT_NAME), results
    )
    return mixed_JNMH, (queries_JNMH, keys, values, mask, mixed_JNMH, normalisers_JNM1)


def _backward(kept: tuple[Any, ...], cotangent_JNMH: jax.Array) -> tuple[jax.Array | None, ...]:
    """Computes each pair's weights again, since keeping them all would take quadratic memory."""
    queries_JNMH, keys, values, mask, mixed_JNMH, normalisers_JNM1 = kept
    means_JNM1 = (cotangent_JNMH.astype(jnp.float32) * mixed_JNMH).sum(-1, keepdims=True)

    def of_queries(
        sums: tuple[jax.Array, ...], block: tuple[jax.Array, ...]
    ) -> tuple[tuple[jax.Array, ...], jax.Array]:
        queries_NMH, cotangent_NMH, normaliser_NM1, mean_NM1, i, seen_J, count = block

        def add(visit: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            j = seen_J[visit]
            weights_NMC = jnp.exp(_scores(queries_NMH, keys, mask, i, j) - normaliser_NM1)
            of_scores_NMC = weights_NMC * (
                _product("nmh,nch->nmc", cotangent_NMH, values[j]) - mean_NM1
            )
            return (
                sums[0] + _product("nmc,nch->nmh", of_scores_NMC, keys[j]),
                sums[1].at[j].add(_product("nmc,nmh->nch", of_scores_NMC, queries_NMH)),
                sums[2].at[j].add(_product("nmc,nmh->nch", weights_NMC, cotangent_NMH)),
            )

        own, *others = jax.lax.fori_loop(
            0, count, add, (jnp.zeros(queries_NMH.shape, jnp.float32), *sums)
        )
        return tuple(others), own

    blocks = queries_JNMH, cotangent_JNMH, normalisers_JNM1, means_JNM1, *_visits(mask)
    zeros: tuple[jax.Array, ...] = (jnp.zeros(keys.shape, jnp.float32),) * 2
    others, own = jax.lax.scan(of_queries, zeros, blocks)
    return *(x.astype(keys.dtype) for x in (own, *others)), None


_in_blocks.defvjp(_forward, _backward)

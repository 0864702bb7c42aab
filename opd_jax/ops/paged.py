"""A layer's KV cache is a pool of pages on each device, and a pass reads only the filled ones.

The keys and the values are [X, N, C, H] on a device: X pages of C positions, for its own N heads.
The devices' pools lie end to end on the first axis, whatever the mesh's shape.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.ops import backends, chunks, cudnn
from opd_jax.ops.distribution import NO_MASS


class KVCache(NamedTuple):
    """The keys and the values are [..., rows or pages, N, positions, H] each."""

    keys: jax.Array
    values: jax.Array


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "pages_BJ",
        "lengths_B",
        "page_B",
        "place_B",
        "slot_X",
        "page_X",
        "filled_X",
        "is_seen_XC",
    ],
    meta_fields=["kernel"],
)
@dataclasses.dataclass(frozen=True)
class PageTable:
    """This says what a pass writes and reads. Each shard numbers its own pages and slots."""

    kernel: str
    # Each slot's pages in order, and the positions that they hold with the new token.
    pages_BJ: jax.Array
    lengths_B: jax.Array
    # Where that token goes. An idle slot's page does not exist.
    page_B: jax.Array
    place_B: jax.Array
    # A visit is one slot reading so many positions of one page. The empty ones come last.
    slot_X: jax.Array
    page_X: jax.Array
    filled_X: jax.Array
    # Which of them it sees.
    is_seen_XC: jax.Array


def table(
    kernel: str,
    stored: jax.Array,
    pages_BJ: jax.Array,
    lengths_B: jax.Array,
    ring: int | None = None,
    window: int = 0,
) -> PageTable:
    """Slots may share pages, as long as a shard's make no more visits than it has pages.

    With a `ring`, a slot's pages hold only so many positions, and it sees the last `window`.
    """
    mesh, page = sharding.current(), stored.shape[2]
    pages = len(stored) // (mesh.size if mesh else 1)
    # The kernels read all that a page holds.
    kernel = "plain" if ring and ring > window else kernel

    def on_shard(pages_BJ: jax.Array, lengths_B: jax.Array) -> PageTable:
        newest_B = (lengths_B - 1) % ring if ring else lengths_B - 1
        lengths_B = lengths_B.clip(max=ring)
        page_B = pages_BJ[jnp.arange(len(lengths_B)), newest_B // page]
        visits_B, visit_X = -(-lengths_B // page), jnp.arange(pages)
        end_B = jnp.cumsum(visits_B)
        slot_X = jnp.searchsorted(end_B[:-1], visit_X, side="right", method="compare_all")
        index_X = visit_X - (end_B - visits_B)[slot_X]
        filled_X = (lengths_B[slot_X] - index_X * page).clip(0, page)
        is_seen_XC = jnp.arange(page) < filled_X[:, None]
        if ring:
            age_XC = (newest_B[slot_X] - index_X * page)[:, None] - jnp.arange(page)
            is_seen_XC &= age_XC % ring < window
        return PageTable(
            kernel,
            pages_BJ,
            lengths_B,
            page_B=jnp.where(lengths_B > 0, page_B, pages),
            place_B=newest_B % page,
            slot_X=slot_X,
            page_X=jnp.where(filled_X > 0, pages_BJ[slot_X, index_X], 0),
            filled_X=filled_X,
            is_seen_XC=is_seen_XC,
        )

    return sharding.by_shard(on_shard)(pages_BJ, lengths_B)


def empty(
    pages: int, page: int, kv_heads: int, width: int, dtype: jnp.dtype, kernel: str
) -> jax.Array:
    """Returns one layer's keys or values, with so many pages for each shard of rows."""
    return sharding.pool(pages, kv_heads, (page, width + -width % 128 * (kernel == "tpu")), dtype)


def insert(
    stored: list[KVCache],
    sequences_LP: KVCache,
    pages_ZJ: jax.Array,
    sequence_ZJ: jax.Array,
    index_ZJC: jax.Array,
) -> list[KVCache]:
    """Fills each shard's pages in every layer from these places, but no page past its last."""

    def on_device(
        stored: list[jax.Array], own_LPNSH: jax.Array, places: tuple[jax.Array, ...]
    ) -> list[jax.Array]:
        (pages_J,), (sequence_J,), (index_JC,) = places
        layers, count, kv_heads, length, width = own_LPNSH.shape
        sequence_LJ1 = (jnp.arange(layers)[:, None] * count + sequence_J)[..., None]
        head_LJN1 = (sequence_LJ1 * kv_heads + jnp.arange(kv_heads))[..., None]
        rows_LJNC = head_LJN1 * length + index_JC[:, None]
        new_LJNCH = own_LPNSH.reshape(-1, width).at[rows_LJNC].get(mode="clip")
        # Or the program would have this gather once for each layer.
        new_LJNCH = jax.lax.optimization_barrier(chunks.padded(new_LJNCH, 4, stored[0].shape[3]))
        return [
            old.at[pages_J].set(new, mode="drop")
            for old, new in zip(stored, new_LJNCH, strict=True)
        ]

    fill = sharding.into_pools(on_device, sequences_LP.keys.shape[2])
    keys, values = (
        fill([own[part] for own in stored], sequences_LP[part], (pages_ZJ, sequence_ZJ, index_ZJC))
        for part in range(2)
    )
    return [*map(KVCache, keys, values)]


def write_and_attend(
    stored: KVCache,
    new_BNH: KVCache,
    queries_BQH: jax.Array,
    table: PageTable,
) -> tuple[jax.Array, KVCache]:
    """Stores each slot's new key and value as the last of its length, and attends over them all.

    An idle slot has the length 0, and gets zeros.
    """
    on_device = _on_device
    if mesh := sharding.current():
        rows, heads = sharding.partition(mesh, new_BNH[0].shape, ("rows", "heads"))
        pools, token = jax.P(sharding.AXES), jax.P(rows, heads)
        on_device = jax.shard_map(  # type: ignore[assignment]
            on_device,
            in_specs=(pools, token, token, jax.P(rows)),
            out_specs=(token, pools),
            check_vma=False,
        )
    return on_device(stored, new_BNH, queries_BQH, table)


def _on_device(
    stored: KVCache,
    new_BNH: KVCache,
    queries_BQH: jax.Array,
    table: PageTable,
) -> tuple[jax.Array, KVCache]:
    whole = pages, kv_heads, page, width = stored[0].shape
    kernel, lengths_B = table.kernel, table.lengths_B
    # As rows of a matrix. For a scatter over several axes, XLA would copy the cache to move them.
    head_BN = table.page_B[:, None] * kv_heads + jnp.arange(kv_heads)
    rows_BN = head_BN * page + table.place_B[:, None]
    keys, values = (
        old.reshape(-1, width)
        .at[rows_BN]
        .set(chunks.padded(new, 2, width), mode="drop")
        .reshape(whole)
        for old, new in zip(stored, new_BNH, strict=True)
    )

    queries_BNGH = chunks.padded(queries_BQH, 2, width).reshape(len(lengths_B), kv_heads, -1, width)
    arrays = queries_BNGH[table.slot_X], keys, values, table.page_X, table.filled_X
    if kernel == "tpu":
        from opd_jax.ops import splash  # Pallas takes a second to import.

        mixed = splash.attend_pages(
            queries_BNGH, keys, values, table.pages_BJ.clip(max=pages - 1), lengths_B
        )
    elif kernel == "cudnn" and cudnn.accepts(cudnn.attend_pages, *arrays):
        mixed = _finished(
            _merged(
                _Sums.empty(queries_BNGH),
                table.slot_X,
                table.filled_X,
                *cudnn.attend_pages(*arrays),
            )
        )
    else:
        mixed = _plain(queries_BNGH, keys, values, table)
    mixed_BQH = mixed.reshape(*queries_BQH.shape[:2], width)[..., : queries_BQH.shape[2]]
    mixed_BQH = jnp.where(lengths_B[:, None, None] > 0, mixed_BQH, 0)
    return mixed_BQH.astype(queries_BQH.dtype), KVCache(keys, values)


class _Sums(NamedTuple):
    """This is each slot's softmax over the pages so far, scaled by the exponential of `peak`."""

    peak_BNG: jax.Array
    total_BNG: jax.Array
    mixed_BNGH: jax.Array

    @classmethod
    def empty(cls, queries_BNGH: jax.Array) -> "_Sums":
        zeros_BNGH = jnp.zeros(queries_BNGH.shape, jnp.float32)
        return cls(zeros_BNGH[..., 0] + NO_MASS, zeros_BNGH[..., 0], zeros_BNGH)


def _merged(
    sums: _Sums,
    slot_X: jax.Array,
    filled_X: jax.Array,
    mixed_XNGH: jax.Array,
    normalisers_XNG: jax.Array,
) -> _Sums:
    """Adds each visit to its slot. A scatter would add in another order each time on a GPU."""
    is_filled_X11 = filled_X[:, None, None] > 0
    owns_BX = (slot_X == jnp.arange(len(sums.peak_BNG))[:, None]) & (filled_X > 0)
    of_pages_BNG = jnp.where(owns_BX[..., None, None], normalisers_XNG, NO_MASS).max(1)
    peak_BNG = jnp.maximum(sums.peak_BNG, of_pages_BNG)
    weights_XNG = jnp.where(is_filled_X11, jnp.exp(normalisers_XNG - peak_BNG[slot_X]), 0)
    weighted_XNGH = jnp.where(is_filled_X11[..., None], weights_XNG[..., None] * mixed_XNGH, 0)
    total_BNG, mixed_BNGH = (
        jnp.tensordot(owns_BX.astype(jnp.float32), x_X, 1) for x_X in (weights_XNG, weighted_XNGH)
    )
    kept_BNG = jnp.exp(sums.peak_BNG - peak_BNG)
    return _Sums(
        peak_BNG,
        sums.total_BNG * kept_BNG + total_BNG,
        sums.mixed_BNGH * kept_BNG[..., None] + mixed_BNGH,
    )


def _finished(sums: _Sums) -> jax.Array:
    return sums.mixed_BNGH / sums.total_BNG[..., None]


def _plain(
    queries_BNGH: jax.Array,
    keys_XNCH: jax.Array,
    values_XNCH: jax.Array,
    table: PageTable,
) -> jax.Array:
    """Attends in plain XLA, in a loop over the visits, a few at a time."""
    pages, _, page, _ = keys_XNCH.shape
    count, dtype = min(pages, max(backends.sizes().cache_block // page, 1)), queries_BNGH.dtype
    visits = [
        chunks.padded(x_X, 0, count)
        for x_X in (table.slot_X, table.page_X, table.filled_X, table.is_seen_XC)
    ]

    def add(index: jax.Array, sums: _Sums) -> _Sums:
        slot_X, page_X, own_X, is_seen_XC = (
            jax.lax.dynamic_slice_in_dim(x, index * count, count) for x in visits
        )
        keys, values = (x.at[page_X].get(mode="clip") for x in (keys_XNCH, values_XNCH))
        scores_XNGC = jnp.einsum(
            "xngh,xnch->xngc",
            queries_BNGH[slot_X],
            keys.astype(dtype),
            preferred_element_type=jnp.float32,
        )
        scores_XNGC = jnp.where(is_seen_XC[:, None, None], scores_XNGC, NO_MASS)
        peak_XNG1 = scores_XNGC.max(-1, keepdims=True)
        weights_XNGC = jnp.exp(scores_XNGC - peak_XNG1)
        total_XNG1 = weights_XNGC.sum(-1, keepdims=True)
        mixed_XNGH = jnp.einsum(
            "xngc,xnch->xngh",
            weights_XNGC.astype(dtype),
            values.astype(dtype),
            preferred_element_type=jnp.float32,
        )
        return _merged(
            sums, slot_X, own_X, mixed_XNGH / total_XNG1, (peak_XNG1 + jnp.log(total_XNG1))[..., 0]
        )

    if count == pages:
        return _finished(add(jnp.int32(0), _Sums.empty(queries_BNGH)))
    used = (table.filled_X > 0).sum()
    with jax.named_scope("pages"):
        return _finished(jax.lax.fori_loop(0, -(-used // count), add, _Sums.empty(queries_BNGH)))

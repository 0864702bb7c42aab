"""A row that takes a slot gets the keys and values of its prompt, and of all that it has written.

A request's prompts are computed once, and copied for each of their responses. Responses that have
begun already go through the model in packs, as in an update.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from opd_jax import packing, sharding
from opd_jax.models import decoding, int8_cache
from opd_jax.models.decoder import Decoder, KVCache
from opd_jax.sampling.books import Books, Request
from opd_jax.types import Batch, PromptPair, Rows


class _Origin(NamedTuple):
    """This says where each row's keys and values are, among some sequences."""

    sequence_R: jax.Array
    prompt_start_R: jax.Array
    response_start_R: jax.Array
    # The positions to copy, or 0 for a row that is not among them.
    count_R: jax.Array


@dataclasses.dataclass(frozen=True)
class Prefill:
    """Call it on the decoding mesh. The model stays on the training mesh."""

    model: Decoder
    mesh: AbstractMesh
    dtype: jnp.dtype
    request: Request
    # Of the request's first prompts.
    prompts_LP: KVCache
    computed: int
    scales_L: KVCache | None
    # None if no row ever comes with tokens.
    packs: packing.Packing | None

    def __call__(self, cache: decoding.Cache, books: Books, is_new_ZB: jax.Array) -> decoding.Cache:
        prompt_R, count = self.request.prompt_R, len(books.status_R)
        is_new_R = jnp.zeros(count, bool).at[books.row_ZB].set(is_new_ZB, mode="drop")
        is_copied_R = is_new_R & (books.lengths_R == 0) & (prompt_R < self.computed)
        zeros_R = jnp.zeros_like(prompt_R)
        origin = _Origin(prompt_R, zeros_R, zeros_R, books.prompt_length_R * is_copied_R)
        cache = _filled(cache, books, self.prompts_LP, origin)
        if self.packs is None:
            return cache
        # A pack takes no empty row. The first pass writes over that one position.
        lengths_R = jnp.where(is_new_R & ~is_copied_R, books.lengths_R.clip(1), 0)
        rows = Rows(prompt_R, books.ids_RT, lengths_R, zeros_R > 0)
        # As a loop, which unlike a branch is sure to leave the cache where it is.
        return jax.lax.fori_loop(
            0,
            lengths_R.any().astype(int),
            lambda _, cache: self._resumed(cache, books, rows),
            cache,
        )

    @jax.named_scope("prefill")
    def _resumed(self, cache: decoding.Cache, books: Books, rows: Rows) -> decoding.Cache:
        assert self.packs
        with jax.sharding.use_abstract_mesh(self.mesh):
            prompts, rows = sharding.everywhere((self.request.prompts, rows))
            kinds = packing.micro_batches(Batch(PromptPair(prompts, prompts), rows), self.packs)

        def add(
            make: Callable[[jax.Array], packing.Packs], index: jax.Array, cache: decoding.Cache
        ) -> decoding.Cache:
            with jax.sharding.use_abstract_mesh(self.mesh):
                packed = make(sharding.constrain(index)).student
                packs_LB = self.model.keys_and_values(packed, self.dtype)
            packed, lengths_R = sharding.everywhere((packed, rows.lengths_R))
            pack_BS, index_BS = jnp.indices(packed.ids_BS.shape)
            pack_R = jnp.full(len(lengths_R), -1).at[packed.row_BC].set(pack_BS, mode="drop")
            start_BS = jax.lax.cummax(index_BS * (packed.positions_BS == 0), 1)
            count_R = (books.prompt_length_R + lengths_R) * (pack_R >= 0)
            origin = _Origin(pack_R, start_BS[pack_R, packed.first_R], packed.first_R, count_R)
            return _filled(cache, books, for_copying(packs_LB, self.scales_L), origin)

        for make, *bounds in kinds:
            start, end = sharding.everywhere(bounds)
            cache = jax.lax.fori_loop(start, end, functools.partial(add, make), cache)
        return cache


def for_copying(sequences_LP: KVCache, scales_L: KVCache | None) -> KVCache:
    """Gives every shard of rows all these keys and values, as its cache stores them."""
    placed = jax.tree.map(lambda x: sharding.constrain(x, None, "rows", "heads"), sequences_LP)
    placed = int8_cache.rounded(placed, scales_L) if scales_L else placed
    whole = jax.tree.map(lambda x: sharding.constrain(x, None, None, "heads"), placed)
    # The TPU compiler aborts on a computed index straight into the result of an all-gather.
    return jax.lax.optimization_barrier(whole)


def _filled(
    cache: decoding.Cache, books: Books, sequences_LP: KVCache, origin: _Origin
) -> decoding.Cache:
    """Copies page by page, and on each shard as many at a time as one sequence would fill."""
    (slot_ZX, place_ZX), page = books.owners_Z, cache[0].keys.shape[2]
    pages, count = slot_ZX.shape[1], len(books.status_R)
    size = min(-(-sequences_LP.keys.shape[3] // page), pages)
    row_ZX = jnp.take_along_axis(books.row_ZB, slot_ZX, 1, mode="fill", fill_value=count)
    is_wanted_ZX = place_ZX * page < origin.count_R.at[row_ZX].get(mode="fill", fill_value=0)
    number_ZX = jnp.cumsum(is_wanted_ZX, 1)

    def copy(turn: jax.Array, cache: decoding.Cache) -> decoding.Cache:
        page_ZJ = (number_ZX[:, None] <= (turn * size + jnp.arange(size))[:, None]).sum(-1)
        row_ZJ, place_ZJ = (
            jnp.take_along_axis(x, page_ZJ, 1, mode="clip") for x in (row_ZX, place_ZX)
        )
        row_ZJ1, position_ZJC = row_ZJ[..., None], place_ZJ[..., None] * page + jnp.arange(page)
        # What a page has past the row's end is never read, and only has to be finite.
        position_ZJC = jnp.minimum(position_ZJC, origin.count_R[row_ZJ1] - 1)
        past_ZJC = position_ZJC - books.prompt_length_R[row_ZJ1]
        index_ZJC = jnp.where(
            past_ZJC < 0,
            origin.prompt_start_R[row_ZJ1] + position_ZJC,
            origin.response_start_R[row_ZJ1] + past_ZJC,
        )
        places = page_ZJ, origin.sequence_R[row_ZJ], index_ZJC
        return decoding.insert(cache, sequences_LP, *sharding.everywhere(places))

    return jax.lax.fori_loop(0, -(-number_ZX[:, -1].max() // size), copy, cache)

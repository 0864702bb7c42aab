"""A row that takes a slot gets the mixers' states for its prompt and all that it has written.

A request's prompts are computed once, and copied for each of their responses. Responses that have
begun already go through the model in packs, as in an update.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from opd_jax import packing, sharding
from opd_jax.models import decoding, int8_cache
from opd_jax.models.decoder import Decoder
from opd_jax.models.mixer import Arrivals, Room
from opd_jax.sampling.books import Books, Request
from opd_jax.types import Batch, Packed, PromptPair, Rows

# A recurrent model leaves a state for each row of a pack, which takes as much as a slot.
RECURRENT_ROWS_A_PACK = 8


@dataclasses.dataclass(frozen=True)
class Prefill:
    """Call it on the decoding mesh. The model stays on the training mesh."""

    model: Decoder
    mesh: AbstractMesh
    dtype: jnp.dtype
    room: Room
    request: Request
    # What the mixers keep of the request's first prompts, and how many those are.
    of_prompts: list[Any]
    computed: int
    scales: decoding.Scales
    # None if no row ever comes with tokens.
    packs: packing.Packing | None

    def __call__(self, cache: decoding.Cache, books: Books, is_new_ZB: jax.Array) -> decoding.Cache:
        prompt_R, count = self.request.prompt_R, len(books.status_R)
        is_new_R = jnp.zeros(count, bool).at[books.row_ZB].set(is_new_ZB, mode="drop")
        is_copied_R = is_new_R & (books.lengths_R == 0) & (prompt_R < self.computed)
        zeros_R, length_R = jnp.zeros_like(prompt_R), books.prompt_length_R
        by_row = Arrivals(is_copied_R, prompt_R, zeros_R, length_R, length_R, zeros_R, zeros_R)
        cache = self._filled(cache, books, self.of_prompts, by_row)
        if self.packs is None:
            return cache
        # A pack takes no empty row. That one position is not copied.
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
        most = RECURRENT_ROWS_A_PACK * self.model.architecture.is_recurrent
        with jax.sharding.use_abstract_mesh(self.mesh):
            prompts, rows = sharding.everywhere((self.request.prompts, rows))
            kinds = packing.micro_batches(
                Batch(PromptPair(prompts, prompts), rows),
                dataclasses.replace(self.packs, most_rows=most),
            )

        def add(
            make: Callable[[jax.Array], packing.Packs], index: jax.Array, cache: decoding.Cache
        ) -> decoding.Cache:
            with jax.sharding.use_abstract_mesh(self.mesh):
                packed = make(sharding.constrain(index)).student
                known = sharding.everywhere((packed, books.prompt_length_R, books.lengths_R))
                by_row, ends_BJ = _in_packs(most, *known)
                kept = self.model.prefill_packs(packed, ends_BJ, self.dtype)
            by_row = sharding.everywhere(by_row)
            return self._filled(cache, books, for_copying(kept, self.scales), by_row)

        for make, *bounds in kinds:
            start, end = sharding.everywhere(bounds)
            cache = jax.lax.fori_loop(start, end, functools.partial(add, make), cache)
        return cache

    def _filled(
        self, cache: decoding.Cache, books: Books, kept: list[Any], by_row: Arrivals
    ) -> decoding.Cache:
        new = jax.tree.map(lambda x_R: x_R.at[books.row_ZB].get(mode="fill", fill_value=0), by_row)
        return decoding.insert(
            self.model, self.room, cache, kept, sharding.everywhere(new), books.owners_Z
        )


def _in_packs(
    most_rows: int, packed: Packed, prompt_length_R: jax.Array, written_R: jax.Array
) -> tuple[Arrivals, jax.Array]:
    """Returns where each row is in these packs, and where each pack's rows end."""
    (pack_BS, index_BS), row_R = jnp.indices(packed.ids_BS.shape), jnp.arange(len(written_R))
    pack_R = jnp.full(len(row_R), len(pack_BS)).at[packed.row_BC].set(pack_BS, mode="drop")
    start_R = jax.lax.cummax(index_BS * (packed.positions_BS == 0), 1)[pack_R, packed.first_R]
    count_R = prompt_length_R + written_R
    turn_R = ((pack_R == pack_R[:, None]) & (row_R < row_R[:, None])).sum(1)
    end_R = jnp.where(written_R > 0, packed.first_R + written_R, start_R + prompt_length_R) - 1
    ends_BJ = jnp.full((len(pack_BS), max(most_rows, 1)), -1)
    ends_BJ = ends_BJ.at[pack_R, turn_R].set(jnp.where(count_R > 0, end_R, -1), mode="drop")
    is_here_R = pack_R < len(pack_BS)
    by_row = Arrivals(is_here_R, pack_R, turn_R, count_R, prompt_length_R, start_R, packed.first_R)
    return by_row, ends_BJ


def for_copying(kept: list[Any], scales: decoding.Scales) -> list[Any]:
    """Gives every shard of rows all that the mixers have kept, as its cache stores it."""
    placed = jax.tree.map(lambda x: sharding.constrain(x, None, "rows", "heads"), kept)
    placed = [
        int8_cache.rounded(own, scale) if scale else own
        for own, scale in zip(placed, scales, strict=True)
    ]
    whole = jax.tree.map(lambda x: sharding.constrain(x, None, None, "heads"), placed)
    # The TPU compiler aborts on a computed index straight into the result of an all-gather.
    return jax.lax.optimization_barrier(whole)

"""This is the attention mixer, over all positions or over a sliding window.

Full attention keeps its keys and values in the pages that the slots share. With a window, each
slot has its own ring of pages instead, in which a position overwrites one that is out of sight.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opd_jax import sharding
from opd_jax.models import int8_cache, rope
from opd_jax.models.architecture import Architecture, LayerKind
from opd_jax.models.layers import Declare, Inputs, Linear, RMSNorm, norm
from opd_jax.models.mixer import Arrivals, Cursors, Room, Sequences
from opd_jax.ops import attention, paged
from opd_jax.ops.paged import KVCache
from opd_jax.types import IfNeeded, Window


class _InSequences(NamedTuple):
    angles: IfNeeded
    last_BS: IfNeeded
    window: IfNeeded


class _InLanes(NamedTuple):
    angles: IfNeeded
    table: paged.PageTable
    # One layer's, with an int8 cache.
    scales: IfNeeded = None


class CacheShape(NamedTuple):
    """These are the sizes of one layer's cache on a shard of rows."""

    pages: int
    page: int
    # The positions in a slot's ring, or 0 for the shared pages.
    ring: int

    @classmethod
    def of(cls, kind: LayerKind, room: Room) -> "CacheShape":
        # Guesses are written ahead, and must not overwrite what the last true token still sees.
        ring = kind.window + room.draft_tokens
        if not kind.window or kind.window >= room.positions:
            return cls(room.pages, room.page, 0)
        page = room.page_for(ring)
        return cls(room.slots * -(-ring // page), page, ring)


class Attention(nnx.Module):
    """It is a `Mixer`."""

    def __init__(self, declare: Declare, model: Architecture, kind: LayerKind) -> None:
        self.model, self.kind = model, kind
        queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
        self.widths = queries * (1 + model.attention_gate), keys, keys
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(declare, (width, model.width), ("heads", "width"), model.qkv_bias)
            for width in self.widths
        )
        self.o_proj = Linear(declare, (model.width, queries), ("width", "heads"), model.output_bias)
        self.q_norm, self.k_norm = (
            model.qk_norm
            and norm(declare, model, model.head_width if model.qk_norm == "head" else n)
            for n in (queries, keys)
        )

    def inputs(self) -> Inputs:
        projections = self.q_proj, self.k_proj, self.v_proj
        return [(own, (width,)) for own, width in zip(projections, self.widths, strict=True)]

    def in_sequences(self, sequences: Sequences) -> _InSequences:
        (positions_BS, last_BS, _), size, window = sequences, self.kind.window, None
        if 0 < size < positions_BS.shape[1]:
            window = Window(positions_BS, positions_BS + size - 1)
            # The keys of a single sequence pass out of sight in their order.
            last_BS, window = (window.reach_BS, None) if last_BS is None else (last_BS, window)
        return _InSequences(self._angles(positions_BS), last_BS, window)

    def prefill(self, projected: list[jax.Array], place: _InSequences) -> tuple[jax.Array, KVCache]:
        def attend(queries: jax.Array, own: KVCache) -> tuple[jax.Array, KVCache]:
            own = KVCache(*(sharding.constrain(x_BNTH, "rows", "heads") for x_BNTH in own))
            return attention.attend(queries, *own, place.last_BS, place.window), own

        return self._mixed(projected, place.angles, attend)

    def in_lanes(self, room: Room, state: KVCache, lanes: Cursors) -> _InLanes:
        shape, pages_BJ, ring = CacheShape.of(self.kind, room), lanes.pages_BJ, None
        if shape.ring:
            own = shape.pages // room.slots
            pages_BJ, ring = lanes.slot_B[:, None] * own + jnp.arange(own), shape.ring
        table = paged.table(
            room.kernel, state.keys, pages_BJ, lanes.lengths_B, ring, self.kind.window
        )
        return _InLanes(
            self._angles(sharding.constrain(lanes.lengths_B, "rows")[:, None] - 1), table
        )

    def decode(
        self, projected: list[jax.Array], place: _InLanes, state: KVCache
    ) -> tuple[jax.Array, KVCache]:
        def attend(queries: jax.Array, own: KVCache) -> tuple[jax.Array, KVCache]:
            new_BNH = KVCache(*(x_BN1H[:, :, 0] for x_BN1H in own))
            mixed_BQH, pages = paged.write_and_attend(state, new_BNH, queries[:, 0], place.table)
            return mixed_BQH[:, None], pages

        return self._mixed(projected, place.angles, int8_cache.rounding(attend, place.scales))

    def init_state(self, room: Room) -> KVCache:
        (pages, page, _), model = CacheShape.of(self.kind, room), self.model
        empty = paged.empty(pages, page, model.kv_heads, model.head_width, room.dtype, room.kernel)
        return KVCache(empty, empty)

    def insert(
        self,
        room: Room,
        states: list[KVCache],
        kept_L: KVCache,
        new: Arrivals,
        owners: Sequence[jax.Array],
    ) -> list[KVCache]:
        """Copies page by page, and on each shard as many at a time as one sequence would fill."""
        (pages, page, ring), shards = CacheShape.of(self.kind, room), len(new.is_new_ZB)
        if ring:
            owners = jnp.divmod(jnp.tile(jnp.arange(pages), (shards, 1)), pages // room.slots)
        slot_ZX, place_ZX = owners
        size = min(-(-kept_L.keys.shape[3] // page), pages)
        count_ZX = jnp.take_along_axis(
            new.count_ZB * new.is_new_ZB, slot_ZX, 1, mode="fill", fill_value=0
        )
        number_ZX = jnp.cumsum(place_ZX * page < count_ZX, 1)

        def copy(turn: jax.Array, stored: list[KVCache]) -> list[KVCache]:
            page_ZJ = (number_ZX[:, None] <= (turn * size + jnp.arange(size))[:, None]).sum(-1)
            take = functools.partial(jnp.take_along_axis, axis=1, mode="clip")
            slot_ZJ, place_ZJ = take(slot_ZX, page_ZJ), take(place_ZX, page_ZJ)
            own = jax.tree.map(lambda x_ZB: take(x_ZB, slot_ZJ)[..., None], new)
            # What a page has past the text's end is never read, and only has to be finite.
            last_ZJ1 = own.count_ZB - 1
            position_ZJC = jnp.minimum(place_ZJ[..., None] * page + jnp.arange(page), last_ZJ1)
            if ring:
                position_ZJC += (last_ZJ1 - position_ZJC) // ring * ring
            past_ZJC = position_ZJC - own.prompt_length_ZB
            index_ZJC = jnp.where(
                past_ZJC < 0, own.prompt_start_ZB + position_ZJC, own.response_start_ZB + past_ZJC
            )
            places = sharding.everywhere((page_ZJ, own.sequence_ZB[..., 0], index_ZJC))
            return paged.insert(stored, kept_L, *places)

        turns = -(-number_ZX[:, -1].max() // size)
        return jax.lax.fori_loop(0, turns, copy, states)

    def _angles(self, positions_BT: jax.Array) -> rope.Angles | None:
        return self.kind.rope.angles(positions_BT) if self.kind.rope else None

    def _mixed(
        self, projected: list[jax.Array], angles: rope.Angles | None, attend: int8_cache.Attend
    ) -> tuple[jax.Array, Any]:
        model, (queries, keys, values), gate = self.model, projected, None

        def split(x_BTO: jax.Array, heads: int) -> jax.Array:
            x_BTNH = x_BTO.reshape(*x_BTO.shape[:2], heads, -1)
            return sharding.constrain(x_BTNH, "rows", None, "heads")

        def normed(x_BTNH: jax.Array, own: RMSNorm | None) -> jax.Array:
            if own and model.qk_norm == "projection":
                return split(own(jax.lax.collapse(x_BTNH, 2, 4)), x_BTNH.shape[2])
            return own(x_BTNH) if own else x_BTNH

        queries = split(queries, model.heads)
        if model.attention_gate:
            queries, gate = jnp.split(queries, 2, -1)
        scale = (model.query_scalar or model.head_width) ** -0.5
        keys = rope.rotate(normed(split(keys, model.kv_heads), self.k_norm), angles)
        mixed_BTQH, kept = attend(
            rope.rotate(normed(queries, self.q_norm), angles, scale),
            KVCache(keys.swapaxes(1, 2), split(values, model.kv_heads).swapaxes(1, 2)),
        )
        if gate is not None:
            mixed_BTQH *= jax.nn.sigmoid(gate)
        return self.o_proj(jax.lax.collapse(mixed_BTQH, 2, 4)), kept

"""The slots of a shard share its pages, and take them as their responses grow.

If the pages run out, the shortest responses give theirs up and start again later. They then draw
the same tokens, so this costs time and nothing else. The longest response always has room.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.models.mixer import Room
from opd_jax.ops import backends


def room_for(
    sampling: schema.Sampling,
    rows: int,
    width: int,
    shards: int,
    platform: str,
    dtype: jnp.dtype = jnp.float32,
    kernel: str = "plain",
) -> Room:
    """Sizes one shard's pool, for so many rows whose prompts have up to `width` tokens.

    The sizes do not depend on `dtype` and `kernel`.
    """
    slots = -(-min(sampling.slots or rows, rows) // shards)
    positions = width + sampling.max_new_tokens
    page = backends.SIZES[platform].page(positions)
    longest = -(-positions // page)
    pages = max(math.ceil((sampling.cache_share or 1) * slots * longest), longest)
    return Room(slots, pages, page, positions, sampling.draft_tokens, dtype, kernel)


class Owners(NamedTuple):
    # Each page's slot, or one past the last if it is free, and its place among that slot's pages.
    slot_X: jax.Array
    place_X: jax.Array


def allocate(
    room: Room, owners: Owners, is_new_B: jax.Array, tokens_B: jax.Array, rank_B: jax.Array
) -> tuple[Owners, jax.Array]:
    """Gives each slot room for `tokens_B`, from the highest rank down, and says which got it.

    A slot keeps the pages that it has, unless it has a new row or gets no room.
    """
    wanted_B, slot_B = -(-tokens_B // room.page), jnp.arange(room.slots)
    has_room_B = wanted_B > 0
    if room.pages < room.slots * room.longest:
        is_ahead_BB = (rank_B > rank_B[:, None]) | (
            (rank_B == rank_B[:, None]) & (slot_B <= slot_B[:, None])
        )
        has_room_B &= (is_ahead_BB * wanted_B).sum(1) <= room.pages
    is_free_X = ~jnp.append(has_room_B & ~is_new_B, False)[owners.slot_X]
    held_B = jnp.zeros(room.slots, jnp.int32).at[owners.slot_X].add(~is_free_X, mode="drop")
    more_B = jnp.where(has_room_B, wanted_B - held_B, 0).clip(0)
    end_B, number_X = jnp.cumsum(more_B), jnp.cumsum(is_free_X) - 1
    taker_X = jnp.searchsorted(end_B, number_X, side="right", method="scan_unrolled")
    place_X = number_X + (held_B + more_B - end_B).at[taker_X].get(mode="clip")
    new = Owners(taker_X, place_X)
    return jax.tree.map(lambda old, own: jnp.where(is_free_X, own, old), owners, new), has_room_B


def of_slots(room: Room, owners: Owners) -> jax.Array:
    """Returns each slot's pages in order, [B, J]. After its last comes one that does not exist."""
    pages_BJ = jnp.full((room.slots, room.longest), room.pages)
    return pages_BJ.at[owners].set(jnp.arange(room.pages), mode="drop")

"""Idle slots check guesses at the next tokens of the busy ones, so one pass can write several.

A token is a function of its logits and its position's key. Every guess runs through the model, a
token is drawn after each, and those are kept whose earlier guesses all came true. So the guesses
decide the speed, and never the result.

A guess is the token that last followed the same few tokens, in the response's prompt or in any
response to that prompt. One hash table holds them all, and a collision costs only a wrong guess.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The lengths of the contexts that are looked up. The longest that is known wins.
ORDERS = (8, 4, 2)
CONTEXT = max(ORDERS)
# An entry is a token's id, and above it the bits of the hash that its place does not tell.
_ID_BITS, _MOST_PLACE_BITS = 20, 22
_NONE = -1


def empty_table(tokens: int) -> jax.Array:
    bits = min((2 * len(ORDERS) * tokens).bit_length(), _MOST_PLACE_BITS)
    return jnp.full(2**bits, _NONE, jnp.int32)


def _mixed(x: jax.Array) -> jax.Array:
    x = (x ^ (x >> 16)) * np.uint32(0x9E3779B1)
    return x ^ (x >> 15)


def _terms(ids_J: jax.Array) -> jax.Array:
    factors_J = np.random.default_rng(0).integers(2**32, size=ids_J.shape[-1], dtype=np.uint32)
    return (ids_J + 1).astype(jnp.uint32) * (factors_J | 1)


def group_of(prompt_S: jax.Array) -> jax.Array:
    """Returns the number under which the responses to a prompt share their guesses."""
    return _mixed(_terms(prompt_S).sum(-1))


def _lookups(size: int, group: jax.Array, context_J: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns a place and its check for each of the `ORDERS`, on a last axis."""
    is_within = np.arange(CONTEXT, 0, -1) <= np.array(ORDERS)[:, None]
    hashes = _mixed(group[..., None] + (_terms(context_J)[..., None, :] * is_within).sum(-1))
    return (hashes % size).astype(jnp.int32), (hashes >> _MOST_PLACE_BITS).astype(jnp.int32)


def learnt(
    table: jax.Array, group: jax.Array, context_J: jax.Array, token: jax.Array, is_real: jax.Array
) -> jax.Array:
    """Notes that these tokens followed these contexts."""
    places, checks = _lookups(len(table), group, context_J)
    places = jnp.where(is_real[..., None], places, len(table))
    entries = checks << _ID_BITS | token[..., None] % 2**_ID_BITS
    # Of several entries for one place, a GPU would set any. The largest is always the same.
    return table.at[places].set(_NONE, mode="drop").at[places].max(entries, mode="drop")


def guess(table: jax.Array, group_B: jax.Array, context_BJ: jax.Array, count: int) -> jax.Array:
    """Returns `count` tokens for each slot, [B, K]. From where nothing is known, they are -1."""

    def once(context_BJ: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        places, checks = _lookups(len(table), group_B, context_BJ)
        entries = table.at[places].get(mode="clip")
        is_known = (entries >> _ID_BITS == checks) & (context_BJ[:, -1:] != _NONE)
        ids_B = jnp.select([*is_known.T], [*entries.T % 2**_ID_BITS], _NONE)
        return jnp.column_stack([context_BJ[:, 1:], ids_B]), ids_B

    return jax.lax.scan(once, context_BJ, length=count)[1].T


class Lanes(NamedTuple):
    """A pass has as many lanes as slots. Each runs a slot's last token, or one of its guesses."""

    slot_B: jax.Array
    # 0 for the last token, and from 1 for the guesses.
    depth_B: jax.Array
    is_used_B: jax.Array
    # The lane of each slot and depth, or one past the last.
    lane_BK: jax.Array


def lanes(pages_BK: jax.Array, most_pages: int) -> Lanes:
    """Deals out one shard's lanes, the shallowest guesses first.

    `pages_BK` is what each slot and depth would read, or 0 if it wants no lane. A pass reads at
    most as many pages as the shard has.
    """
    slots, pages_M = len(pages_BK), pages_BK.T.ravel()
    is_wanted_M = (pages_M > 0) & (jnp.cumsum(pages_M) <= most_pages)
    number_M, lane_B = jnp.cumsum(is_wanted_M), jnp.arange(slots)
    taken_B = jnp.searchsorted(number_M, lane_B, side="right", method="compare_all")
    is_used_B = lane_B < number_M[-1]
    depth_B, slot_B = jnp.divmod(taken_B * is_used_B, slots)
    lane_M = jnp.where(is_wanted_M, jnp.minimum(number_M - 1, slots), slots)
    return Lanes(slot_B, depth_B, is_used_B, lane_M.reshape(-1, slots).T)

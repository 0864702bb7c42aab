"""Decoding's attention on one CPU: a slot at a time, and only over what that slot holds."""

import jax
import jax.numpy as jnp

from opd_jax import sharding

BLOCK = 64
# In a shorter cache, the loops cost more than they skip.
SHORTEST_CACHE = 256


def pays(cache_length: int) -> bool:
    return sharding.is_one_cpu() and cache_length >= SHORTEST_CACHE


def attend(
    queries_B1QH: jax.Array, keys_BNSH: jax.Array, values_BNSH: jax.Array, positions_B: jax.Array
) -> jax.Array:
    """Slot b sees its keys up to `positions_B[b]`, inclusive. At position 0 it costs no block."""
    slots, kv_heads, length, width = keys_BNSH.shape
    queries_BNGH = queries_B1QH.reshape(slots, kv_heads, -1, width).astype(jnp.float32)

    def of_slot(slot: jax.Array) -> jax.Array:
        queries_NGH, position = queries_BNGH[slot], positions_B[slot]

        def read(start: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
            """The scores and the values of these positions."""
            keys_NCH, values_NCH = (
                jax.lax.dynamic_slice(x, (slot, 0, start, 0), (1, kv_heads, size, width))[0]
                for x in (keys_BNSH, values_BNSH)
            )
            scores_NGC = jnp.einsum("ngh,nch->ngc", queries_NGH, keys_NCH.astype(jnp.float32))
            return scores_NGC, values_NCH.astype(jnp.float32)

        def add_block(index: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak_NG1, total_NG1, mixed_NGH = sums
            # The cache's last block overlaps the one before it.
            start = jnp.minimum(index * BLOCK, length - BLOCK)
            scores_NGC, values_NCH = read(start, BLOCK)
            place_C = start + jnp.arange(BLOCK)
            is_new_C = (place_C >= index * BLOCK) & (place_C < position)
            scores_NGC = jnp.where(is_new_C, scores_NGC, -jnp.inf)
            higher_NG1 = jnp.maximum(peak_NG1, scores_NGC.max(-1, keepdims=True))
            weights_NGC, kept_NG1 = jnp.exp(scores_NGC - higher_NG1), jnp.exp(peak_NG1 - higher_NG1)
            total_NG1 = total_NG1 * kept_NG1 + weights_NGC.sum(-1, keepdims=True)
            return higher_NG1, total_NG1, mixed_NGH * kept_NG1 + weights_NGC @ values_NCH

        # The softmax starts with the token itself, so it is never empty.
        own_NG1, own_N1H = read(position, 1)
        first = own_NG1, jnp.ones_like(own_NG1), jnp.broadcast_to(own_N1H, queries_NGH.shape)
        _, total_NG1, mixed_NGH = jax.lax.fori_loop(0, -(-position // BLOCK), add_block, first)
        return mixed_NGH / total_NG1

    mixed_BNGH = jax.lax.map(of_slot, jnp.arange(slots))
    return mixed_BNGH.reshape(queries_B1QH.shape).astype(queries_B1QH.dtype)

"""Keys and values in int8 have one scale for each channel, which is fixed for a whole rollout.

Such scales move onto the queries and the output, so attention itself needs none. The TPU's kernel
could take a scale for each token, but would first spread those to the size of the cache.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax.models.rope import Rope
from opd_jax.ops.paged import KVCache

# Takes queries [B, T, Q, H], keys and values [B, N, T, H]. Returns the output, and what to keep.
Attend = Callable[[jax.Array, KVCache], tuple[jax.Array, Any]]
# What the prompts' largest value becomes. A response is clipped at about twice that.
_LARGEST = 64


def scales(prompts_LP: KVCache, lengths_P: jax.Array, rope: Rope | None) -> KVCache:
    """Returns [L, N, H] for each, from the first `lengths_P` positions of the first prompts."""
    keys, values = (x.astype(jnp.float32) for x in prompts_LP)
    lengths_P = jnp.pad(lengths_P, (0, keys.shape[1] - len(lengths_P)))
    is_real_P1S1 = jnp.arange(keys.shape[3])[:, None] < lengths_P[:, None, None, None]

    def scale(sizes_LPNSH: jax.Array) -> jax.Array:
        largest_LNH = sizes_LPNSH.max((1, 3), where=is_real_P1S1, initial=1e-6)
        # In a short prompt, a channel can be small by chance.
        return jnp.maximum(largest_LNH, jnp.median(largest_LNH, -1)[..., None]) / _LARGEST

    # RoPE turns channels in pairs, so at a later position either may have the pair's whole length.
    half = len(rope.frequencies) if rope else 0
    first, second, rest = jnp.split(keys, [half, 2 * half], -1)
    sizes = jnp.concatenate([*[jnp.hypot(first, second)] * 2, jnp.abs(rest)], -1)
    return KVCache(scale(sizes), scale(jnp.abs(values)))


def rounded(exact: KVCache, scales: KVCache) -> KVCache:
    """Rounds one layer's, or a stack's."""

    def to_int8(x_BNSH: jax.Array, scale_NH: jax.Array) -> jax.Array:
        whole_BNSH = jnp.round(x_BNSH / scale_NH[..., None, :, None, :])
        return whole_BNSH.clip(-127, 127).astype(jnp.int8)

    return jax.tree.map(to_int8, exact, scales)


def rounding(attend: Attend, scales_NH: KVCache | None) -> Attend:
    """Gives `attend` its keys and values in int8. Without scales, it stays as it is."""
    if scales_NH is None:
        return attend

    def in_int8(queries: jax.Array, own: KVCache) -> tuple[jax.Array, Any]:
        sharing = queries.shape[2] // own.keys.shape[1]
        keys_QH, values_QH = (scale_NH.repeat(sharing, axis=0) for scale_NH in scales_NH)
        mixed, kept = attend((queries * keys_QH).astype(queries.dtype), rounded(own, scales_NH))
        return (mixed * values_QH).astype(queries.dtype), kept

    return in_int8

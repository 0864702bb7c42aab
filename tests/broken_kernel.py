"""A fault to plant: decoding attends over one position too few, and misses its own token."""

import jax.numpy as jnp

from opd_jax.ops import attention, paged_cache


def plant(setattr=setattr):
    plain, paged = attention.attend, paged_cache.paged_attention

    def short_plain(queries, keys, values, visible_BTS):
        if queries.shape[1] == 1:
            visible_BTS = jnp.roll(visible_BTS, -1, -1).at[..., -1].set(False).at[..., 0].set(True)
        return plain(queries, keys, values, visible_BTS)

    def short_paged(queries, keys, values, lengths, *more, **options):
        return paged(queries, keys, values, jnp.maximum(lengths - 1, 1), *more, **options)

    setattr(attention, "attend", short_plain)
    setattr(paged_cache, "paged_attention", short_paged)

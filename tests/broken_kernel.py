"""A fault to plant: decoding attends over one position too few, and misses its own token."""

import jax.numpy as jnp

from opd_jax.ops import paged, splash


def plant(setattr=setattr):
    plain, by_kernel = paged._plain, splash.attend_pages

    def short_plain(queries, keys, values, table, filled_X):
        lengths_B = jnp.zeros(len(queries), int).at[table.slot_X].add(filled_X, mode="drop")
        short_X = jnp.maximum(lengths_B - 1, 1)[table.slot_X] - table.start_X
        return plain(queries, keys, values, table, short_X.clip(0, filled_X))

    def short_kernel(queries, keys, values, table, lengths_B):
        return by_kernel(queries, keys, values, table, lengths_B - (lengths_B > 1))

    setattr(paged, "_plain", short_plain)
    setattr(splash, "attend_pages", short_kernel)

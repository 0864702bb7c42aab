"""A fault to plant: decoding attends over one position too few, and misses its own token."""

import dataclasses

import jax.numpy as jnp

from opd_jax.ops import paged, splash


def plant(setattr=setattr):
    plain, by_kernel = paged._plain, splash.attend_pages

    def short_plain(queries, keys, values, table):
        is_last_X = table.page_X == table.page_B[table.slot_X]
        short_X = table.filled_X - (is_last_X & (table.lengths_B[table.slot_X] > 1))
        is_seen_XC = table.is_seen_XC & (jnp.arange(keys.shape[2]) < short_X[:, None])
        short = dataclasses.replace(table, filled_X=short_X.clip(0), is_seen_XC=is_seen_XC)
        return plain(queries, keys, values, short)

    def short_kernel(queries, keys, values, table, lengths_B):
        return by_kernel(queries, keys, values, table, lengths_B - (lengths_B > 1))

    setattr(paged, "_plain", short_plain)
    setattr(splash, "attend_pages", short_kernel)

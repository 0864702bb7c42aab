"""Between two rounds, waiting rows get slots and pages. No model takes part."""

import types

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.sampling import pages, sampler


def test_a_row_does_not_wait_for_a_full_shard_while_another_is_empty():
    settings = schema.Sampling(max_new_tokens=1000, cache_share=0.25)
    shape = pages.PoolShape.of(settings, rows=8, width=8, shards=2, platform="cpu")
    books = sampler._empty_books(8, 1000, shape, 2)
    books = books._replace(
        status_R=books.status_R.at[0].set(sampler.RUNNING).at[1].set(sampler.WAITING),
        lengths_R=books.lengths_R.at[0].set(970),
        row_ZB=books.row_ZB.at[0, 1].set(0),
    )
    spec = types.SimpleNamespace(sampling=settings)
    schedule = jax.jit(sampler._Loop(spec, shape, None, None, None, jnp.zeros(8, int))._scheduled)
    for passes in range(2):
        books, _ = schedule(books._replace(counts=books.counts._replace(passes=passes)))
        assert (books.status_R[1] == sampler.RUNNING) == bool(passes)
    assert books.row_ZB[0, 1] == 0 and 1 in books.row_ZB[1]

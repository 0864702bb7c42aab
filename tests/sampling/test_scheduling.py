"""Between two rounds, waiting rows get slots and pages. No model takes part."""

import functools
from unittest import mock

import jax

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.sampling import books as bookkeeping
from opd_jax.sampling import pages
from opd_jax.sampling.books import RUNNING, WAITING
from opd_jax.selfcheck import synthetic


def test_a_row_does_not_wait_for_a_full_shard_while_another_is_empty():
    settings = schema.Sampling(1, 8, max_new_tokens=1000, cache_share=0.25)
    room = pages.room_for(settings, rows=8, width=8, shards=2, platform="cpu")
    spec = bookkeeping.SampleSpec(None, settings, 1.0, int8_cache=False, stops_loops=False)
    with mock.patch.object(sharding, "row_shards", lambda: 2):
        books = bookkeeping.empty(spec, synthetic.request(settings, 8), room)
    books = books._replace(
        status_R=books.status_R.at[0].set(RUNNING).at[1].set(WAITING),
        lengths_R=books.lengths_R.at[0].set(970),
        row_ZB=books.row_ZB.at[0, 1].set(0),
    )
    schedule = jax.jit(functools.partial(bookkeeping.scheduled, spec, room, pauses=False))
    for passes in range(2):
        books = books._replace(counts=books.counts._replace(passes=passes))
        books, _ = schedule(books, books.status_R == WAITING)
        assert (books.status_R[1] == RUNNING) == bool(passes)
    assert books.row_ZB[0, 1] == 0 and 1 in books.row_ZB[1]

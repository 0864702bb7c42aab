"""Each way to read a cache of shuffled pages, against dense attention in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from opd_jax.ops import cudnn, paged
from tests.step import stepping

KV_HEADS, GROUP = 2, 3
# Idle slots at both ends and inside, the edges of a page of 8, and a slot that is full.
LENGTHS = np.array([0, 1, 7, 8, 9, 0, 17, 24, 0], np.int32)


def filled_pool(lengths, page, width, dtype):
    """Returns the arguments of `write_and_attend`. What no slot has written is noise too."""
    random, slots, longest = np.random.default_rng(0), len(lengths), -(-max(lengths) // page)
    held = [(slot, start) for slot, n in enumerate(lengths) for start in range(0, n, page)]
    count = len(held) + 3
    order = random.permutation(count)
    pages, owners = np.full((slots, longest), count), np.tile([0, 2**30], (count, 1))
    for place, (slot, start) in zip(order, held, strict=False):
        pages[slot, start // page], owners[place] = place, (slot, start)
    table = paged.PageTable(*(x.astype(np.int32) for x in (pages, *owners.T, order)))
    stored, new = (
        tuple((3 * random.normal(size=(2, *shape, width))).astype(dtype))
        for shape in ((count, KV_HEADS, page), (slots, KV_HEADS))
    )
    queries = random.normal(size=(slots, KV_HEADS * GROUP, width)) / width**0.5
    return stored, new, queries.astype(np.float32 if dtype == np.int8 else dtype), table, lengths


def assert_writes_one_place_and_reads_its_own(kernel, arguments, atol):
    mixed, written = jax.jit(functools.partial(paged.write_and_attend, kernel))(*arguments)
    stored, new, queries, table, lengths = jax.tree.map(np.array, arguments)
    page, expected = stored[0].shape[2], np.zeros(queries.shape)
    for slot in np.flatnonzero(lengths):
        index, place = np.divmod(np.arange(lengths[slot]), page)
        own = table.pages_BJ[slot, index]
        for cache, token in zip(stored, new, strict=True):
            cache[own[-1], :, place[-1]] = token[slot]
        for head, query in enumerate(queries[slot].astype(float)):
            keys, values = (x[own, head // GROUP, place].astype(float) for x in stored)
            expected[slot, head] = scipy.special.softmax(keys @ query) @ values
    np.testing.assert_allclose(np.asarray(mixed, float), expected, atol=atol)
    np.testing.assert_array_equal(written, stored)


@pytest.mark.parametrize(("dtype", "block"), [(np.float32, 24), (np.int8, 24), (np.float32, 1024)])
def test_plain_attention_in_several_blocks_of_pages_and_in_one(dtype, block, monkeypatch):
    stepping.resize(monkeypatch, cache_block=block)
    assert_writes_one_place_and_reads_its_own("plain", filled_pool(LENGTHS, 8, 8, dtype), 2e-5)


def test_cudnns_pages_are_merged_whatever_it_leaves_in_the_empty_ones(monkeypatch):
    def attend_pages(queries, keys, values, filled):
        scores = jnp.einsum("xngh,xnch->xngc", queries, keys)
        filled = filled[:, None, None, None]
        scores = jnp.where(jnp.arange(keys.shape[2]) < filled, scores, -jnp.inf)
        scores = jnp.where(filled > 0, scores, jnp.nan)
        return jax.nn.softmax(scores) @ values, jax.nn.logsumexp(scores, -1)

    monkeypatch.setattr(cudnn, "attend_pages", attend_pages)
    monkeypatch.delattr(paged, "_plain")
    assert_writes_one_place_and_reads_its_own("cudnn", filled_pool(LENGTHS, 8, 8, np.float32), 2e-5)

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
    pages = np.full((slots, longest), count, np.int32)
    for place, (slot, start) in zip(order, held, strict=False):
        pages[slot, start // page] = place
    stored, new = (
        tuple((3 * random.normal(size=(2, *shape, width))).astype(dtype))
        for shape in ((count, KV_HEADS, page), (slots, KV_HEADS))
    )
    queries = random.normal(size=(slots, KV_HEADS * GROUP, width)) / width**0.5
    return stored, new, queries.astype(np.float32 if dtype == np.int8 else dtype), pages, lengths


def write_and_attend(kernel, stored, new, queries, pages, lengths):
    table = paged.table(kernel, stored[0], pages, lengths)
    return paged.write_and_attend(stored, new, queries, table)


def assert_writes_one_place_and_reads_its_own(kernel, arguments, atol):
    mixed, written = jax.jit(functools.partial(write_and_attend, kernel))(*arguments)
    stored, new, queries, pages, lengths = jax.tree.map(np.array, arguments)
    page, expected = stored[0].shape[2], np.zeros(queries.shape)
    for slot in np.flatnonzero(lengths):
        index, place = np.divmod(np.arange(lengths[slot]), page)
        own = pages[slot, index]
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
    def attend_pages(queries, keys, values, pages, filled):
        keys, values = keys[pages], values[pages]
        scores = jnp.einsum("xngh,xnch->xngc", queries, keys)
        filled = filled[:, None, None, None]
        scores = jnp.where(jnp.arange(keys.shape[2]) < filled, scores, -jnp.inf)
        scores = jnp.where(filled > 0, scores, jnp.nan)
        return jax.nn.softmax(scores) @ values, jax.nn.logsumexp(scores, -1)

    monkeypatch.setattr(cudnn, "attend_pages", attend_pages)
    monkeypatch.delattr(paged, "_plain")
    assert_writes_one_place_and_reads_its_own("cudnn", filled_pool(LENGTHS, 8, 8, np.float32), 2e-5)


@pytest.mark.parametrize("kernel", ["plain", "tpu"])
def test_slots_that_share_pages_each_see_the_shorter_ones_new_tokens(kernel):
    page, width, dtype = (8, 8, np.float32) if kernel == "plain" else (256, 128, jnp.bfloat16)
    *arrays, pages, _ = filled_pool(np.array([page + 1, 0, 0, 1]), page, width, dtype)
    lengths = np.array([page - 1, page, page + 1, 1], np.int32)
    arguments = *arrays, pages[[0, 0, 0, 3]], lengths
    assert_writes_one_place_and_reads_its_own(kernel, arguments, 2e-5 if width == 8 else 0.06)

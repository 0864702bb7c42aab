"""The grouped products of every platform, and the delta rule on packs of any shape."""

import jax
import numpy as np
import pytest
import torch

from opd_jax import sharding
from opd_jax.ops import delta_rule
from opd_jax.ops.grouped import Groups
from tests.step import stepping


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("tokens", [1, 20, 150])
def test_grouped_products_and_their_gradients(platform, tokens, monkeypatch):
    monkeypatch.setattr(sharding, "platform", lambda: platform)
    random, experts = np.random.default_rng(tokens), 9
    # One expert is crowded, one is idle, and the last number stands for none.
    chosen = np.stack([np.zeros(tokens, int), random.integers(2, experts + 1, tokens)], 1)
    shapes = (tokens, 5), (experts, 3, 5), (tokens, 2), (tokens, 2, 3)
    *arrays, upstream = (random.normal(size=shape).astype(np.float32) for shape in shapes)

    def routed(x, weight, shares):
        groups = Groups.of(chosen, experts)
        return groups.collect(groups.product(groups.spread(x), weight) * groups.of_choices(shares))

    def both_ways(*arrays):
        result, backward = jax.vjp(routed, *arrays)
        return result, *backward(upstream)

    x, weight, shares = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays)
    padded = torch.cat([weight, torch.zeros(1, 3, 5)])
    expected = torch.einsum("md,mkod,mk->mko", x, padded[torch.tensor(chosen)], shares)
    expected.backward(torch.tensor(upstream))
    wanted = expected.detach(), x.grad, weight.grad, shares.grad
    for ours, theirs in zip(jax.jit(both_ways)(*arrays), wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def random_pack(random, length):
    """Returns the positions, `last` and each place's parent. Prompts may be empty."""
    positions, last, parents = [], [], []
    while len(last) < length - 10:
        prompt, responses = (
            random.choice([0, 1, 3, 8, 13]),
            random.integers(1, 12, random.integers(1, 4)),
        )
        start = len(last)
        if (end := start + prompt + responses.sum()) > length:
            continue
        for size, first in [(prompt, 0), *((size, prompt) for size in responses)]:
            here = len(last)
            parents += [start + first - 1 if first else -1, *range(here, here + size - 1)][:size]
            positions += range(first, first + size)
            last += [end - 1 if here == start and prompt else here + size - 1] * size
    padding = range(len(last), length)
    return (
        np.array(positions + [0] * len(padding)),
        np.array([*last, *padding]),
        parents + [-1] * len(padding),
    )


def test_the_chunked_delta_rule_equals_the_recurrence_along_each_branch(monkeypatch):
    stepping.resize(monkeypatch, delta_chunk=8)
    length, chunked = 75, jax.jit(lambda *arrays: delta_rule.over_pack(*arrays))
    earlier = jax.jit(lambda *arrays: delta_rule.earlier(*(x[None] for x in arrays), 3)[0])
    for seed in range(30):
        random = np.random.default_rng(seed)
        positions, last, parents = random_pack(random, length)
        queries, keys = random.normal(0, 0.5, (2, length, 2, 4))
        values, (decay, rate) = (
            random.normal(size=(length, 2, 2, 3)),
            random.random((2, length, 2, 2)),
        )
        states, outputs = np.zeros((length + 1, 2, 2, 4, 3)), []
        for at, parent in enumerate(parents):
            state = states[parent] * np.exp(-0.2 * decay[at])[..., None, None]
            change = rate[at, ..., None] * (values[at] - np.einsum("nk,ngkv->ngv", keys[at], state))
            states[at] = state + np.einsum("nk,ngv->ngkv", keys[at], change)
            outputs.append(np.einsum("nk,ngkv->ngv", queries[at], states[at]))

        ends = np.array([-1, *random.integers(length, size=5)])
        terms = delta_rule.Terms(queries, keys, values, -0.2 * decay, rate)
        mixed, matrices = chunked(terms, positions, last, ends)
        np.testing.assert_allclose(mixed, outputs, atol=1e-4)
        np.testing.assert_allclose(matrices, states[ends], atol=1e-4)
        parent = np.array([*parents, -1])
        ancestors = np.stack([parent, parent[parent], parent[parent[parent]]], 1)[:-1]
        assert (earlier(positions, last) == ancestors % (length + 1)).all()


def test_the_delta_rules_gradient_takes_memory_linear_in_length():
    def scratch(length):
        shapes = (2, 16), (2, 16), (2, 2, 16), (2, 2), (2, 2)
        terms = delta_rule.Terms(*(jax.ShapeDtypeStruct((length, *s), np.float32) for s in shapes))
        places = np.arange(length), np.full(length, length - 1)
        gradient = jax.grad(lambda terms, *own: delta_rule.over_pack(terms, *own, None)[0].sum())
        return (
            jax.jit(gradient).lower(terms, *places).compile().memory_analysis().temp_size_in_bytes
        )

    assert scratch(8192) < 9 * scratch(1024)

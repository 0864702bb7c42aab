import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from opd_jax.ops import attention, backends, cudnn, paged_cache


def splash(*arrays):
    with backends.choice("splash"):
        return attention.attend_causally(*arrays)


def as_for_cudnn(*arrays):
    return cudnn.attend(*arrays, implementation="xla")


@pytest.mark.parametrize(
    ("attend", "block", "prefix", "length"),
    [
        (attention.attend_causally, 4, 5, 11),
        (attention.attend_causally, 64, 5, 11),
        (splash, None, 150, 140),  # Several blocks, one of them all padding in the first row.
        (splash, None, 0, 11),
        (as_for_cudnn, None, 9, 4),
    ],
)
def test_values_and_gradients_match_pytorch(attend, block, prefix, length, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    rng, prefix_lengths = np.random.default_rng(0), np.array([0, prefix * 3 // 5, prefix], np.int32)
    shapes = (3, length, 6, 8), (3, 2, prefix + length, 8), (3, 2, prefix + length, 8)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    inputs[0] *= 8**-0.5
    cotangent = rng.normal(size=shapes[0]).astype(np.float32)

    @jax.jit
    def forward_and_backward(*inputs):
        output, backward = jax.vjp(lambda *x: attend(*x, prefix_lengths), *inputs)
        return output, backward(cotangent)

    output, gradients = forward_and_backward(*inputs)

    queries, keys, values = (
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs
    )
    visible = torch.ones(3, 1, length, prefix + length).tril(prefix).bool()
    for row, used in enumerate(prefix_lengths):
        visible[row, ..., used:prefix] = False
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, scale=1, enable_gqa=True
    ).transpose(1, 2)
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5)
    for ours, theirs in zip(gradients, (queries, keys, values), strict=True):
        np.testing.assert_allclose(ours, theirs.grad, atol=5e-5)


def test_memory_is_linear_in_the_length():
    def scratch_bytes(length):
        gradient = jax.grad(
            lambda *x: attention.attend_causally(*x, jnp.zeros(1, int)).sum(), (0, 1, 2)
        )
        keys = jnp.zeros((1, 1, length, 8))
        compiled = jax.jit(gradient).lower(jnp.zeros((1, length, 2, 8)), keys, keys).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192) < 5 * scratch_bytes(2048)


def test_the_paged_cache_writes_one_place_and_reads_each_slots_own_length():
    rng, positions, layer, width = np.random.default_rng(0), np.array([0, 300, 255]), 1, 16

    def draw(*shape):  # Values that the kernel's rounding leaves alone.
        return rng.normal(size=shape).astype(jnp.bfloat16).astype(np.float32)

    shape = paged_cache.shape(layers=2, slots=3, kv_heads=2, length=301, width=width)
    stored = tuple(np.array(paged_cache.widen(draw(*shape[:-1], width))) for _ in range(2))
    new, queries = (draw(3, 2, width), draw(3, 2, width)), draw(3, 6, width)
    mixed, written = jax.jit(paged_cache.write_and_attend)(stored, new, queries, layer, positions)

    for slot, position in enumerate(positions):
        for cache, token in zip(stored, new, strict=True):
            cache[:, layer, slot, position, :width] = token[slot]
        keys, values = (torch.tensor(x[:, layer, slot, : position + 1, :width]) for x in stored)
        expected = torch.nn.functional.scaled_dot_product_attention(
            torch.tensor(queries[slot, :, None]), keys, values, scale=1, enable_gqa=True
        )
        np.testing.assert_allclose(mixed[slot], expected[:, 0], atol=1e-5)
    np.testing.assert_array_equal(written, stored)

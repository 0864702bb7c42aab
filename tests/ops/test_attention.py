import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from opd_jax.ops import attention


@pytest.mark.parametrize("block", [4, 64])
def test_values_and_gradients_match_pytorch(block, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    rng, prefix, length, prefix_lengths = np.random.default_rng(0), 5, 11, np.array([0, 3, 5])
    shapes = (3, length, 6, 8), (3, 2, prefix + length, 8), (3, 2, prefix + length, 8)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    cotangent = rng.normal(size=shapes[0]).astype(np.float32)

    output, backward = jax.vjp(lambda *x: attention.attend_causally(*x, prefix_lengths), *inputs)

    queries, keys, values = (
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs
    )
    visible = torch.ones(3, 1, length, prefix + length).tril(prefix).bool()
    for row, used in enumerate(prefix_lengths):
        visible[row, ..., used:prefix] = False
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, enable_gqa=True
    ).transpose(1, 2)
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5)
    for ours, theirs in zip(backward(cotangent), (queries, keys, values), strict=True):
        np.testing.assert_allclose(ours, theirs.grad, atol=1e-5)


def test_memory_is_linear_in_the_length():
    def scratch_bytes(length):
        gradient = jax.grad(
            lambda *x: attention.attend_causally(*x, jnp.zeros(1, int)).sum(), (0, 1, 2)
        )
        keys = jnp.zeros((1, 1, length, 8))
        compiled = jax.jit(gradient).lower(jnp.zeros((1, length, 2, 8)), keys, keys).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192) < 5 * scratch_bytes(2048)

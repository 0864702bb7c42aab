import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from opd_jax.ops import attention, backends, cudnn
from opd_jax.types import Window
from tests.step import stepping


def splash(*arrays):
    with backends.choice("splash"):
        return attention.attend(*arrays)


def as_for_cudnn(*arrays):
    return cudnn.attend(*arrays, implementation="xla")


def two_packs(length):
    """Returns `last_BS` and what each query sees, of packs with shared prompts and padding."""
    # In twentieths of the length: a prompt, and then the responses that continue it.
    packs = [[(2, 1, 13, 4)], [(7, 1, 2), (0, 2), (1, 5)]]
    last = np.tile(np.arange(length, dtype=np.int32), (2, 1))
    visible = np.tile(np.eye(length, dtype=bool), (2, 1, 1))
    for row, groups in enumerate(packs):
        start = 0
        for group in groups:
            edges = (start + np.cumsum([0, *group])) * length // 20
            prompt, *responses = map(slice, edges, edges[1:])
            last[row, prompt], visible[row, edges[0] : edges[-1], prompt] = edges[-1] - 1, True
            for own in responses:
                last[row, own], visible[row, own, own] = own.stop - 1, True
            start += sum(group)
    return last, np.tril(visible)


@pytest.mark.parametrize(
    ("attend", "length", "is_packed", "reach"),
    [
        (attention.attend, 43, True, 0),  # In blocks, of which the last is not full.
        (attention.attend, 23, True, 4),
        (attention.attend, 43, True, 9),
        (attention.attend, 43, False, 0),
        (splash, 290, True, 60),
        (splash, 11, False, 0),
        (as_for_cudnn, 290, True, 0),
        (as_for_cudnn, 290, True, 60),
        (as_for_cudnn, 13, False, 0),
    ],
)
def test_values_and_gradients_match_pytorch(attend, length, is_packed, reach, monkeypatch):
    stepping.resize(monkeypatch, attention_block=8)
    monkeypatch.setattr(cudnn, "QUERY_BLOCK", 128)
    monkeypatch.setattr("opd_jax.ops.splash._QUERIES_A_CALL", 256)
    last, visible = two_packs(length) if is_packed else (None, np.tri(length, dtype=bool)[None])
    positions = visible.sum(-1, np.int32) - 1
    window = Window(positions, positions + reach) if reach else None
    if reach:
        visible &= positions[..., None] - positions[:, None] <= reach
    rng, shapes = np.random.default_rng(0), [(2, length, 6, 8), *[(2, 2, length, 8)] * 2]
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    inputs[0] *= 8**-0.5
    cotangent = rng.normal(size=shapes[0]).astype(np.float32)

    @jax.jit
    def forward_and_backward(*inputs):
        output, backward = jax.vjp(lambda *x: attend(*x, last, window), *inputs)
        return output, backward(cotangent)

    output, gradients = forward_and_backward(*inputs)

    queries, keys, values = (
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs
    )
    visible = torch.tensor(visible[:, None])
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, visible, scale=1, enable_gqa=True
    ).transpose(1, 2)
    expected.backward(torch.tensor(cotangent))
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5)
    for ours, theirs in zip(gradients, (queries, keys, values), strict=True):
        np.testing.assert_allclose(ours, theirs.grad, atol=5e-5)


def test_memory_is_linear_in_the_length():
    def scratch_bytes(length):
        gradient = jax.grad(lambda *x: attention.attend(*x, None, None).sum(), (0, 1, 2))
        keys = jnp.zeros((1, 1, length, 8))
        compiled = jax.jit(gradient).lower(jnp.zeros((1, length, 2, 8)), keys, keys).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192) < 5 * scratch_bytes(2048)

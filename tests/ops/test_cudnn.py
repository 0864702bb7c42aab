"""What happens when cuDNN refuses a shape. A CPU refuses all of them, in earnest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from opd_jax.ops import attention, backends, cudnn
from opd_jax.planning import gpus


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(backends, "_has_cudnn_attention", lambda: True)
    cudnn._refusal.cache_clear()
    cudnn._warn_once.cache_clear()


def warnings_while_matching_pytorch(monkeypatch):
    said = []
    monkeypatch.setattr(cudnn._log, "warning", lambda text, *values: said.append(text % values))
    queries, keys, values = (
        np.random.default_rng(0).normal(size=(3, 1, 2, 9, 8)).astype(jnp.bfloat16)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(torch.tensor(x.astype(float)) for x in (queries, keys, values)), is_causal=True, scale=1
    )
    for _ in range(2):
        attend = jax.jit(lambda *arrays: attention.attend(*arrays, None, None))
        mixed = attend(queries.swapaxes(1, 2), keys, values).swapaxes(1, 2)
        np.testing.assert_allclose(mixed.astype(np.float32), expected, atol=0.03)
    return said


def test_a_refusal_while_tracing_falls_back_and_is_told_once(monkeypatch):
    (said,) = warnings_while_matching_pytorch(monkeypatch)
    assert "cuDNN is not detected" in said and "Plain attention takes its place" in said


def test_so_does_a_refusal_while_compiling(monkeypatch):
    with gpus.answering_for(gpus.CARDS["h100"]):
        (said,) = warnings_while_matching_pytorch(monkeypatch)
    assert "dot_product_attention" in said and "not detected" not in said


def test_what_it_accepts_is_used(monkeypatch):
    calls, by_xla = [], jax.nn.dot_product_attention

    def accepting(*arrays, implementation, **options):
        calls.append(arrays[0].shape[1])
        return by_xla(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", accepting)
    assert warnings_while_matching_pytorch(monkeypatch) == []
    # The trial, and the two programs.
    assert calls == [128] * 3

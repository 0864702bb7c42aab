import numpy as np
import pytest

from opd_jax.ops import topk


@pytest.mark.parametrize(("size", "k"), [(12, 4), (1000, 3), (4097, 32), (20_000, 32)])
@pytest.mark.parametrize("kind", ["distinct", "tied", "one_block", "mostly_forbidden"])
def test_equals_a_stable_sort(size, k, kind):
    values = np.random.default_rng(0).normal(size=(2, 3, size)).astype(np.float32)
    if kind == "tied":
        values = values.round() + 0.0 - 10
    if kind == "one_block":
        values[..., -k:] += 100
    if kind == "mostly_forbidden":
        values[..., 2:] = -np.inf

    top, ids = topk.top_k(values, k)

    expected = np.argsort(-values, axis=-1, kind="stable")[..., :k]
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_array_equal(top, np.take_along_axis(values, expected, -1))

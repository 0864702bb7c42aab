import jax
import numpy as np
import pytest
import scipy.special

from opd_jax.ops import live_attention

LENGTH = 150
# The first, the edges of a block, the overlapping last block, and the last.
POSITIONS = np.array([0, 1, 63, 64, 65, 128, 129, LENGTH - 1], np.int32)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_each_slot_matches_dense_float64_over_its_own_positions(dtype):
    random = np.random.default_rng(0)
    queries = random.normal(size=(len(POSITIONS), 1, 6, 8)).astype(np.float32) / 3
    keys, values = (3 * random.normal(size=(2, len(POSITIONS), 2, LENGTH, 8))).astype(dtype)

    mixed = jax.jit(live_attention.attend)(queries, keys, values, POSITIONS)
    for slot, position in enumerate(POSITIONS):
        for head in range(6):
            seen = slot, head // 3, slice(position + 1)
            scores = keys[seen].astype(np.float64) @ queries[slot, 0, head]
            expected = scipy.special.softmax(scores) @ values[seen]
            np.testing.assert_allclose(mixed[slot, 0, head], expected, atol=2e-5)

"""The chains have the lengths of their workloads, by exact propagation of their transitions."""

import numpy as np
import pytest
import scipy.special

from opd_jax.selfcheck import chain


@pytest.mark.parametrize(
    ("workload", "mean", "median", "at_cap"),
    [("early", 1000, 530, 0.023), ("late", 5900, 4550, 0.068)],
)
@pytest.mark.parametrize("shrink", [1, 16])
def test_mean_median_and_share_at_the_cap(workload, mean, median, at_cap, shrink):
    embedding_VS, head_VS = chain.weights(workload, chain.CAP // shrink, 32_768, width=64)
    chances_SV = scipy.special.softmax(8 * head_VS.T, axis=1)
    going_on_SS = chances_SV[:, :-1] @ embedding_VS[:-1]
    state_S, alive = embedding_VS[0], []
    for _ in range(chain.CAP // shrink):
        alive.append(state_S.sum())
        state_S = state_S @ going_on_SS
    found = shrink * sum(alive), shrink * (np.array(alive) > 0.5).sum(), state_S.sum()
    assert found == pytest.approx((mean, median, at_cap), rel=0.06)

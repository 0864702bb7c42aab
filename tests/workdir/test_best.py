import contextlib
import math

import jax
import numpy as np
import pytest

from opd_jax.workdir.checkpoints import BestCheckpoint
from tests import tiny


@pytest.mark.parametrize(
    ("metric", "offers", "expected"),
    [
        ("eval/a/pass@1", [(0, 0.2, ""), (1, 0.5, ""), (2, 0.5, ""), (3, 0.4, "")], 1),
        ("eval/kl", [(0, math.nan, ""), (1, 0.5, ""), (2, 0.3, ""), (3, 0.4, "")], 2),
        # A resume from before the best, and then other problems.
        ("eval/a/avg@4", [(4, 0.5, ""), (2, 0.6, ""), (3, 0.55, "")], 2),
        ("eval/a/avg@4", [(1, 0.9, "easy"), (2, 0.1, "hard")], 2),
    ],
)
def test_the_best_weights_outlive_restarts(pair, tmp_path, metric, offers, expected):
    model = tiny.load_decoder(pair.student)
    for step, value, basis in offers:
        with contextlib.closing(BestCheckpoint(tmp_path)) as best:
            marked = jax.tree.map(lambda weight, step=step: weight * 0 + step, model)
            best.offer(step, marked, {metric: value}, metric, basis)
    with contextlib.closing(BestCheckpoint(tmp_path)) as best:
        assert np.unique(best.restore(model).head_weight_VD).tolist() == [expected]
    assert [path.name for path in tmp_path.glob("checkpoints_best/[0-9]*")] == [str(expected)]

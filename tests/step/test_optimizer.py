import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.config import schema
from opd_jax.step import optimizer
from tests.step import stepping


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
    ],
)
def test_warm_up_and_decay(schedule, expected):
    settings = schema.Optimizer(learning_rate=1.0, warmup_steps=2, schedule=schedule)
    rates = [optimizer.learning_rate(settings, step, 6) for step in range(1, 7)]
    assert rates == pytest.approx(expected, abs=1e-5)


def test_a_non_finite_update_changes_nothing_and_is_counted(pair, monkeypatch):
    with stepping.running(pair.config()) as run:
        trainer = run.trainer
        run.step(1)
        before, learner = jax.tree.map(np.array, trainer.state), trainer.learner(run.task, 2, 2)

        broken = jax.tree.map(lambda weight: weight * jnp.nan, learner.frozen)
        with monkeypatch.context() as patch:
            patch.setattr(
                trainer, "learner", lambda *_: dataclasses.replace(learner, frozen=broken)
            )
            assert not run.step(2).outputs.updates.applied.any()

        assert trainer.state.skipped_updates == 1
        jax.tree.map(np.testing.assert_array_equal, trainer.state[:2], before[:2])
        assert run.step(3).outputs.updates.applied.all()
        assert (trainer.state.adam.count, trainer.state.skipped_updates) == (2, 1)

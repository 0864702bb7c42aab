"""Turns with equal prompts. `tests/training/test_agents.py` replays such a run in PyTorch."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.step import loss, shared_prompts, turns
from opd_jax.types import Targets
from tests.step import test_equivalence
from tests.step.test_uneven_lengths import assert_same_metrics
from tests.training.test_agents import AGENT


@pytest.mark.parametrize(
    ("prompts", "read"),
    [
        ([1, 2, 3, 4, 5], [[1, 2], [3, 4], [5, 0]]),
        ([1, 2, 2, 3, 3, 3, 3], [[1, 2], [3, 0]]),
        ([1] * 7, [[1, 0]]),
        ([], []),
    ],
)
def test_each_prompt_is_read_once_and_each_row_meets_its_own(prompts, read):
    prompts_R, seen = np.pad(np.array(prompts, np.int32), (0, 7 - len(prompts))), []
    weights_RT = np.arange(1.0, 15.0).reshape(7, 2) * (prompts_R > 0)[:, None]
    rows = loss.Rows(None, None, jnp.sign(prompts_R), None, None, Targets())

    def with_prompts(prompts_P, over_rows):
        jax.debug.callback(lambda x: seen.append(x.tolist()), prompts_P, ordered=True)
        return over_rows(lambda rows, w_BT: (w_BT.sum(), w_BT * prompts_P[rows.prompt_B, None]))

    total, by_row = jax.jit(lambda *x: shared_prompts.run(with_prompts, *x, size=2))(
        prompts_R, rows, weights_RT
    )
    jax.effects_barrier()
    assert seen == read and total == weights_RT.sum()
    np.testing.assert_array_equal(by_row, weights_RT * prompts_R[:, None])


def test_equal_prompts_become_neighbours_inside_their_own_update(pair):
    def move(ours, theirs):
        example = types.SimpleNamespace(student_ids=(ours,), teacher_ids=(theirs,))
        own = {"ids_T": [1], "logprobs_T": [0], "entropy_T": [0], "truncated": False}
        return types.SimpleNamespace(example=example, **own)

    moves = [move(*ids) for ids in [(1, 1), (1, 2), (1, 1), (3, 3), (1, 1), (3, 3)]]
    *_, places = turns.as_rows(moves, validation.resolve(pair.config(AGENT)))
    assert places.tolist() == [1, 0, 2, 13, 12, 14]


@pytest.mark.slow
def test_every_metric_is_that_of_a_step_that_shares_nothing(pair, tmp_path):
    for name, shares in (("apart", False), ("shared", True)):
        changes = {"train.share_prompts": shares, "rollout.group_size": 4, "eval.every": 0}
        opd_jax.train(pair.config(AGENT | changes), tmp_path / name)
    assert_same_metrics(tmp_path / "apart", tmp_path / "shared")
    sharded = pair.overrides(AGENT | changes | {"mesh.fsdp": 4, "mesh.tensor": 2})
    test_equivalence.train_on_eight_devices([(str(tmp_path / "eight"), sharded)])
    assert_same_metrics(tmp_path / "apart", tmp_path / "eight")

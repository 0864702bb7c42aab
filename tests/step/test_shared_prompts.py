"""Turns with equal prompts. `tests/sources/test_agents.py` replays such a run in PyTorch."""

import types

import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.data.examples import Example
from tests.sources.test_agents import AGENT
from tests.step import stepping, test_equivalence
from tests.step.test_uneven_lengths import assert_same_metrics


def test_equal_prompts_become_neighbours_inside_their_own_update(pair):
    def move(ours, theirs):
        example = Example(None, (ours,), (theirs,))
        own = {"ids_T": [1], "logprobs_T": [0], "entropy_T": [0], "truncated": False}
        return types.SimpleNamespace(example=example, **own)

    moves = [move(*ids) for ids in [(1, 1), (1, 2), (1, 1), (3, 3), (1, 1), (3, 3)]]
    _, places = stepping.source(validation.resolve(pair.config(AGENT)))._batch(moves)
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

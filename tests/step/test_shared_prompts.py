"""Turns with equal prompts. `tests/sources/test_agents.py` replays such a run in PyTorch."""

import types

import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.data.examples import Example
from opd_jax.sources import episodes
from opd_jax.types import Batch
from tests.sources.test_agents import AGENT
from tests.step import stepping, test_equivalence
from tests.step.test_uneven_lengths import assert_same_metrics


def test_turns_share_a_prompt_only_if_it_is_equal_for_both_models(pair):
    def move(ours, theirs):
        example = Example(None, (ours,), (theirs,))
        own = {"ids_T": [1], "logprobs_T": [0], "entropy_T": [0], "truncated": False}
        return types.SimpleNamespace(example=example, **own)

    moves = [move(*ids) for ids in [(1, 1), (1, 2), (1, 1), (3, 3), (1, 1), (3, 3)]]
    batch, places = stepping.source(validation.resolve(pair.config(AGENT)))._batch(moves)
    assert places.tolist() == [0, 1, 2, 12, 13, 14]
    assert batch.rows.prompt_R[places].tolist() == [0, 1, 0, 12, 0, 12]


@pytest.mark.slow
def test_every_metric_is_that_of_a_step_that_shares_nothing(pair, tmp_path, monkeypatch):
    changes, sharing = {"rollout.group_size": 4, "eval.every": 0}, episodes.Episodes._batch

    def apart(source, moves):
        batch, places = sharing(source, moves)
        own = batch.rows.prompt_R
        prompts = jax.tree.map(lambda x_P: x_P[own], batch.prompts)
        return Batch(
            prompts, batch.rows._replace(prompt_R=np.indices(own.shape, own.dtype)[0])
        ), places

    opd_jax.train(pair.config(AGENT | changes), tmp_path / "shared")
    monkeypatch.setattr(episodes.Episodes, "_batch", apart)
    opd_jax.train(pair.config(AGENT | changes), tmp_path / "apart")
    assert_same_metrics(tmp_path / "apart", tmp_path / "shared")
    sharded = pair.overrides(AGENT | changes | {"mesh.fsdp": 4, "mesh.tensor": 2})
    test_equivalence.train_on_eight_devices([(str(tmp_path / "eight"), sharded)])
    assert_same_metrics(tmp_path / "apart", tmp_path / "eight")

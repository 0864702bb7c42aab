"""Packs of two sizes, blocks, pages and rounds, at lengths small enough for tiny models."""

import numpy as np
import pytest

import opd_jax
from opd_jax.step import signals
from tests import reference, tiny
from tests.step import stepping, test_equivalence

UNEVEN = {
    "rollout.max_new_tokens": 24,
    "rollout.slots": 5,
    "rollout.cache_share": 0.5,
    "train.microbatch_tokens": 12,
    "train.updates_per_rollout": 2,
    "mask.strings": ("a",),
}
# Each update is one pack, with room for all its rows at the cap.
PADDED = UNEVEN | {"rollout.cache_share": 1.0, "train.microbatch_tokens": 1000}
SMALL = {
    "head_chunk": 5,
    "attention_block": 16,
    "cache_block": 24,
    "pages": (8, 8),
    "passes_a_round": 3,
}
SHRINK = f"""
import dataclasses
from opd_jax.ops.backends import SIZES
SIZES["cpu"] = dataclasses.replace(SIZES["cpu"], **{SMALL})
"""


def test_a_run_matches_pytorch(pair, tmp_path, monkeypatch):
    stepping.resize(monkeypatch, **SMALL)
    config = pair.config(UNEVEN)
    result = opd_jax.train(config, tmp_path)
    lengths = [len(row["response_ids"]) for row in tiny.read_jsonl(tmp_path / "rollouts/1.jsonl")]
    assert min(lengths) <= 6 and max(lengths) > 12

    expected, history = reference.replay(config, tmp_path, [1e-3, 1e-3])
    logged = [[row["train/loss"], row["train/grad_norm"]] for row in result.metrics]
    np.testing.assert_allclose(logged, history, rtol=1e-4)
    start, exported = reference.load(pair.student), reference.load(result.export_path)
    assert reference.change_error(start, expected, exported) < 5e-3
    # Decoding across pages and rounds agrees with reading whole responses.
    assert max(row["signal/sampler_logprob_gap"] for row in result.metrics) < 1e-4


def assert_same_metrics(expected, actual):
    wanted, got = (tiny.read_jsonl(run / "metrics.jsonl")[-1] for run in (expected, actual))
    wanted = {name: value for name, value in wanted.items() if not name.startswith("perf/")}
    assert {name: got[name] for name in wanted} == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    "method",
    [
        {"objective.name": "sampled", "objective.gamma": 0.9},
        *(
            pytest.param(method, marks=pytest.mark.slow)
            for method in (
                {
                    "teacher.model": "",
                    "teacher.weights": "ema",
                    "teacher.template": "{problem} Why?",
                },
                {"objective.name": "topk_tail_bucket", "mask.stop": "merge"},
                {"objective.name": "jsd", "objective.anchor_share": 0.3, "lora.rank": 2},
                {"precision.int8_teacher": True},
                {"objective.name": "forward_kl", "responses.writer": "teacher"},
            )
        ),
    ],
)
@pytest.mark.slow
def test_every_metric_is_that_of_the_padded_step(pair, tmp_path, monkeypatch, method):
    opd_jax.train(pair.config(PADDED | method), tmp_path / "padded")
    stepping.resize(monkeypatch, **SMALL)
    opd_jax.train(pair.config(UNEVEN | method), tmp_path / "packed")
    assert_same_metrics(tmp_path / "padded", tmp_path / "packed")


@pytest.mark.slow
def test_rows_with_more_and_fewer_probes_give_the_padded_steps_signals(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_TOKENS_PER_PROBE", 2)
    changes = {"log.signals": True, "steps": 1}
    opd_jax.train(pair.config(PADDED | changes), tmp_path / "padded")
    stepping.resize(monkeypatch, **SMALL)
    opd_jax.train(pair.config(UNEVEN | changes), tmp_path / "skipped")
    assert "signal/overlap" in tiny.read_jsonl(tmp_path / "padded/metrics.jsonl")[-1]
    assert_same_metrics(tmp_path / "padded", tmp_path / "skipped")


@pytest.mark.slow
def test_eight_devices_give_the_padded_step_of_one(pair, tmp_path, monkeypatch):
    opd_jax.train(pair.config(PADDED), tmp_path / "one")
    monkeypatch.setattr(test_equivalence, "TRAIN_EACH", SHRINK + test_equivalence.TRAIN_EACH)
    mesh = {"mesh.fsdp": 4, "mesh.tensor": 2}
    test_equivalence.train_on_eight_devices(
        [(str(tmp_path / "eight"), pair.overrides(UNEVEN | mesh))]
    )
    assert_same_metrics(tmp_path / "one", tmp_path / "eight")

"""Skipping padding and growing the cache, at lengths small enough for tiny models."""

import numpy as np
import pytest

import opd_jax
from opd_jax.models import decoding
from opd_jax.ops import live_attention
from opd_jax.step import microbatches, signals, spec
from tests import reference, tiny
from tests.step import test_equivalence

UNEVEN = {
    "rollout.max_new_tokens": 24,
    "rollout.slots": 5,
    "train.microbatch_tokens": 24,
    "train.length_buckets": 3,
    "train.updates_per_rollout": 2,
    "mask.strings": ("a",),
}
SHRINK = """
from opd_jax.models import decoding
from opd_jax.step import microbatches
microbatches.SHORTEST_BUCKET, decoding.cache_stages = 4, lambda prompt, cap, _: (cap // 4, cap)
"""


def shrink(monkeypatch, scores_inside=False):
    if scores_inside:
        monkeypatch.setattr(spec, "MOST_TARGETS_ON_CPU", 0)
    monkeypatch.setattr(microbatches, "SHORTEST_BUCKET", 4)
    monkeypatch.setattr(decoding, "SHORTEST_TAIL", 4)
    monkeypatch.setattr(live_attention, "BLOCK", 7)
    monkeypatch.setattr(live_attention, "SHORTEST_CACHE", 7)
    monkeypatch.setattr(decoding, "cache_stages", lambda prompt, cap, _: (cap // 4, cap))


@pytest.mark.parametrize(
    ("prompt", "cap", "platform", "expected"),
    [
        (100, 16384, "cpu", (256, 1024, 4096, 16384)),
        (2048, 16384, "gpu", (1024, 4096, 16384)),
        (2048, 512, "gpu", (512,)),
        (100, 16384, "tpu", (16384,)),
    ],
)
def test_each_stage_of_the_cache_is_at_most_half_the_next(prompt, cap, platform, expected):
    assert decoding.cache_stages(prompt, cap, platform) == expected


def test_a_run_matches_pytorch(pair, tmp_path, monkeypatch):
    shrink(monkeypatch)
    config = pair.config(UNEVEN)
    result = opd_jax.train(config, tmp_path)
    lengths = [len(row["response_ids"]) for row in tiny.read_jsonl(tmp_path / "rollouts/1.jsonl")]
    assert min(lengths) <= 6 and max(lengths) > 12

    expected, history = reference.replay(config, tmp_path, [1e-3, 1e-3])
    logged = [[row["train/loss"], row["train/grad_norm"]] for row in result.metrics]
    np.testing.assert_allclose(logged, history, rtol=1e-4)
    start, exported = reference.load(pair.student), reference.load(result.export_path)
    assert reference.change_error(start, expected, exported) < 5e-3
    # Decoding across the cache's stages agrees with reading whole responses.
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
def test_every_metric_is_that_of_the_padded_step(pair, tmp_path, monkeypatch, method):
    config = pair.config(UNEVEN | method)
    opd_jax.train(config, tmp_path / "padded")
    for name in ("ahead", "inside"):
        shrink(monkeypatch, scores_inside=name == "inside")
        opd_jax.train(config, tmp_path / name)
        assert_same_metrics(tmp_path / "padded", tmp_path / name)


@pytest.mark.parametrize("scores_inside", [False, True])
@pytest.mark.slow
def test_buckets_with_more_and_fewer_probes_give_the_padded_steps_signals(
    pair, tmp_path, monkeypatch, scores_inside
):
    monkeypatch.setattr(signals, "_TOKENS_PER_PROBE", 2)
    config = pair.config(UNEVEN | {"log.signals": True, "steps": 1})
    opd_jax.train(config, tmp_path / "padded")
    shrink(monkeypatch, scores_inside)
    opd_jax.train(config, tmp_path / "skipped")
    assert "signal/overlap" in tiny.read_jsonl(tmp_path / "padded/metrics.jsonl")[-1]
    assert_same_metrics(tmp_path / "padded", tmp_path / "skipped")


@pytest.mark.slow
def test_eight_devices_give_the_padded_step_of_one(pair, tmp_path, monkeypatch):
    opd_jax.train(pair.config(UNEVEN), tmp_path / "one")
    monkeypatch.setattr(test_equivalence, "TRAIN_EACH", SHRINK + test_equivalence.TRAIN_EACH)
    mesh = {"mesh.fsdp": 4, "mesh.tensor": 2}
    test_equivalence.train_on_eight_devices(
        [(str(tmp_path / "eight"), pair.overrides(UNEVEN | mesh))]
    )
    assert_same_metrics(tmp_path / "one", tmp_path / "eight")

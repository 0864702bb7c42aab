import dataclasses
import types

import numpy as np
import pytest
import scipy.stats

import opd_jax
from opd_jax.config import validation
from opd_jax.errors import BrokenRun
from opd_jax.evaluation.statistics import Estimate
from opd_jax.studies.lab import arms, protocol, report, site, trials


def test_a_difference_is_paired_by_seed():
    ours, theirs = [0.5, 0.7, 0.6, 0.9, 0.4], [0.48, 0.66, 0.59, 0.85, 0.39]
    results = {"a": [{"accuracy": x} for x in ours], "b": [{"accuracy": x} for x in theirs]}
    measured = report.measure(arms.Claim("Paper", "", ["a"], ["b"]), results)
    expected = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    assert (measured.low, measured.high) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("kind", "low", "high", "expected"),
    [
        ("gain", 0.01, 0.2, "Reproduced"),
        ("gain", -0.01, 0.2, "Not reproduced: no clear difference"),
        ("gain", -0.2, -0.01, "Not reproduced: the opposite"),
        ("no_gain", -0.2, 0.02, "Reproduced"),
        ("no_gain", -0.2, 0.2, "Not reproduced: no clear difference"),
        ("no_gain", 0.1, 0.2, "Not reproduced: the opposite"),
    ],
)
def test_verdicts(kind, low, high, expected):
    claim = arms.Claim("Paper", "", [], [], kind)
    assert report.verdict(claim, Estimate((low + high) / 2, low, high)) == expected


def test_the_spread_of_gradients_is_unbiased():
    random = np.random.default_rng(0)
    spread = trials.spread(random.normal(0.5, 2, (4, 100_000)))
    assert spread["gradient_variance"] == pytest.approx(4 * 100_000, rel=0.02)
    assert spread["gradient_signal"] == pytest.approx(0.25 * 100_000, rel=0.08)


def test_every_claim_names_arms_and_every_arm_is_a_valid_config(tmp_path):
    assert {name for claim in arms.CLAIMS for name in (*claim.more, *claim.less)} <= set(arms.ARMS)
    lab = site.Site(tmp_path, protocol.FULL)
    for name, arm in arms.ARMS.items():
        assert arm.needs <= set(arms.MODELS)
        settings = validation.resolve(arms.config(lab, name, seed=1, rate=1e-3))
        assert settings.steps * settings.rollout.prompts * settings.rollout.group_size == 80 * 16


def test_a_run_that_breaks_scores_nothing_and_the_arm_goes_on(tmp_path, monkeypatch):
    def train(config, folder):
        if config.optimizer.learning_rate == 1e-2 or config.seed == 2:
            raise BrokenRun("It diverged.")
        return types.SimpleNamespace(export_path=folder)

    monkeypatch.setattr(opd_jax, "train", train)
    monkeypatch.setattr(trials, "_scores", lambda *_: {"accuracy": 0.5, "kl": 0.1})
    monkeypatch.setattr(trials, "first_gradients", lambda *_: np.array([[1.0], [2.0]]))
    lab = site.Site(tmp_path, dataclasses.replace(protocol.QUICK, rates=(1e-2, 1e-3), seeds=2))
    trials.run(lab, "topk")
    results = report.read(lab)
    assert results["topk"]["rate"] == 1e-3
    assert [seed["accuracy"] for seed in results["topk"]["seeds"]] == [0.5, 0]
    assert "| 25.0 [0.0, 100.0], with 0 for 1 that broke |" in report.as_markdown(results)

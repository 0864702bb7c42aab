"""A run that broke down says so, whatever its earlier scores were."""

import pytest

import opd_jax
from opd_jax.reporting import verdict
from tests.reporting import workdirs
from tests.reporting.test_verdict import judged, scores, trained

CLOSER, DIVERGED = "The student moved closer to the teacher.", "The run diverged."
STUCK = "The run skipped every update, so the student learnt nothing."


def nearing(folder, losses=(1.0,) * 4, skipped=(0,) * 4, tokens=9, **config):
    """Its KL has fallen by step 2 of 4."""
    rows = [
        {"step": step, "train/loss": loss, "train/tokens": tokens, "train/skipped_updates": count}
        for step, (loss, count) in enumerate(zip(losses, skipped, strict=True), 1)
    ]
    workdirs.run(folder, rows, steps=4, **config)
    workdirs.hold_out(folder, 0, [2.0, 2.1, 2.2])
    workdirs.hold_out(folder, 2, [1.0, 1.1, 1.1])
    return folder


@pytest.mark.parametrize(
    "last",
    [{"eval/kl": None}, {"eval/kl": 0.0}, {"eval/loss": None}, {"rollout/entropy": None}],
    ids=str,
)
def test_an_earlier_gain_does_not_count_after_divergence(tmp_path, last):
    assert judged(nearing(tmp_path))[0].headline == CLOSER
    (name,) = last
    workdirs.log(tmp_path, 3, {name: 1.0})
    workdirs.log(tmp_path, 4, last)
    (result,) = judged(tmp_path)
    assert (result.tone, result.headline) == ("bad", DIVERGED)
    assert result.reasons[0] == f"{name} was not finite at step 4."
    assert scores(tmp_path)[0].progress == 0


@pytest.mark.parametrize(
    ("losses", "skipped", "more", "headline"),
    [
        ((1, 1, 1, None), (0, 0, 0, 1), {}, CLOSER[:-1]),
        ((1, None, None, None), (0, 1, 2, 3), {}, DIVERGED),
        ((None,) * 4, (1, 2, 3, 4), {}, STUCK),
        ((None,) * 4, (1, 2, 3, 4), {"tokens": 0}, STUCK),
        ((1,) * 4, (1, 2, 3, 4), {"train": {"updates_per_rollout": 2}}, CLOSER[:-1]),
    ],
)
def test_skipped_updates(tmp_path, losses, skipped, more, headline):
    (result,) = judged(nearing(tmp_path, losses, skipped, **more))
    assert result.headline.startswith(headline)
    assert ("mask.strings" in result.reasons[-1]) == ("tokens" in more)


def test_a_run_that_was_ended_as_unsound_has_not_finished(tmp_path):
    workdirs.log(nearing(tmp_path), 4, {"train/failed": 1})
    (result,) = judged(tmp_path)
    assert (result.headline, result.track.run.is_finished) == ("The run failed at step 4.", False)


def test_a_gap_in_the_evaluations_is_a_warning_and_is_named_on_the_chart(tmp_path):
    workdirs.log(nearing(tmp_path), 1, {"eval/kl": None})
    page = opd_jax.view(tmp_path, only=["verdict", "evaluation"]).html
    assert "See the warning." in workdirs.text(page, "verdict")
    assert "not finite, the first at step 1." in workdirs.text(page, "evaluation")


def test_a_diverged_run_is_not_ranked(tmp_path):
    first, second = trained(tmp_path / "a", 40, 50), trained(tmp_path / "b", 40, 70)
    assert verdict.compare([scores(first), scores(second)])
    workdirs.log(second, 2, {"rollout/entropy": None})
    assert not verdict.compare([scores(first), scores(second)])

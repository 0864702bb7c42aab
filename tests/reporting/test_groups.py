"""Seeds of one experiment, added evaluations, rewards, and what the charts' axes span."""

import json

import numpy as np
import pytest
from scipy import stats

import opd_jax
from opd_jax.reporting import changes, drawing, groups, runs
from tests import tiny
from tests.reporting import workdirs
from tests.reporting.test_verdict import judged, scores, solved, trained

KLS = np.arange(1.0, 5)


def seeded(root, name, falls, **config):
    folders = []
    for seed, fall in enumerate(falls):
        rows = [{"step": step, "train/loss": seed**2 + step} for step in (1, 2)]
        folder = root / f"{name}-{seed}"
        workdirs.run(folder, rows, seed=seed, objective={"name": name}, **config)
        workdirs.hold_out(folder, 0, KLS)
        workdirs.hold_out(folder, 2, KLS - fall)
        folders.append(folder)
    return folders


def lines(folders):
    return groups.grouped(runs.tracks(runs.read(folders)))


def said(folders, part="verdict"):
    return workdirs.text(opd_jax.view(folders, only=part).html, part)


@pytest.fixture
def drawn(monkeypatch):
    """Collects the axes of the charts."""
    found = []
    monkeypatch.setattr(drawing, "image", lambda axes: found.append(axes) or "")
    return found


def test_two_settings_are_ranked_with_an_interval_over_seeds(tmp_path):
    a, b = np.array([0.1, 0.3, 0.8]), np.array([0.3, 0.55, 0.99])
    text = said([*seeded(tmp_path, "a", a), *seeded(tmp_path, "b", b)])
    low, high = stats.ttest_rel(a, b).confidence_interval()
    expected = (
        "b-* (1.89 at step 2, the mean of 3 seeds) is lower than "
        "a-* (2.1 at step 2, the mean of 3 seeds): "
        f"-0.213 (95% interval {low:.3g} to {high:.3g})"
    )
    assert expected in text.replace("\N{MINUS SIGN}", "-")
    # Each run of a improves on every prompt, but three such runs do not show that the next will.
    assert text.index("No measurable change") < text.index("moved closer")
    assert text.endswith("Setting a-* b-* objective.name a b seed 0 , 1 , 2 0 , 1 , 2")


def test_a_mean_has_a_band_of_its_seeds_and_its_scores_an_interval(tmp_path, drawn):
    falls = np.array([0.1, 0.2, 0.6])
    folders = seeded(tmp_path, "a", falls)
    for folder, fall in zip(folders, falls, strict=True):
        workdirs.hold_out(folder, 2, [2 - fall] * 4)
    opd_jax.view(folders, only=["train/loss", "eval/kl"])
    loss, kl = drawn
    assert loss.lines[0].get_ydata() == pytest.approx(np.array([1, 2]) + 5 / 3)
    assert {*loss.collections[0].get_paths()[0].vertices[:, 1]} == {1, 2, 5, 6}
    expected = stats.ttest_1samp(2 - falls, 0).confidence_interval()
    assert kl.collections[1].get_segments()[-1][:, 1] == pytest.approx(expected)


def test_without_saved_answers_the_seeds_still_count(tmp_path, monkeypatch):
    folders = [workdirs.run(tmp_path / str(seed), seed=seed) for seed in range(2)]
    for folder, count in zip(folders, (60, 99), strict=True):
        workdirs.evaluate(folder, 0, "sums", solved(1))
        workdirs.evaluate(folder, 2, "sums", solved(count))
    monkeypatch.setattr(changes, "ANSWER_BYTES", 0)
    (score,) = changes.main_scores(*lines(folders))
    assert (score.at(2).low, score.at(2).high) == (0, 1)
    assert -1 <= score.change.low < 0 < score.change.high <= 1 and not score.change.is_paired


def test_a_seed_that_diverged_is_left_out_and_named(tmp_path):
    folders = [*seeded(tmp_path, "a", [0.1] * 3), *seeded(tmp_path, "b", [0.5] * 3)]
    workdirs.log(folders[-1], 2, {"rollout/entropy": None})
    assert [line.name for line in lines(folders)] == ["a-* (3 seeds)", "b-0, b-1 (2 seeds)", "b-2"]
    text = said(folders)
    assert "That leaves out b-2, which broke down" in text and "were never finite" in text


def test_a_mean_ends_where_its_slowest_seed_is(tmp_path, drawn):
    folders = seeded(tmp_path, "a", [0.1, 0.3], steps=4)
    workdirs.log(folders[0], 3, {"train/loss": 9.0, "mine/late": 1.0})
    workdirs.hold_out(folders[0], 4, KLS / 100)
    text = workdirs.text(opd_jax.view(folders).html, "verdict")
    assert "from 2.5 to 2.3" in text and "The means end at step 2, where a-1 is" in text
    assert [2, 9] in [list(line.get_ydata()) for line in drawn[1].lines]


def test_seeds_with_other_held_out_prompts_say_so(tmp_path):
    a, b = seeded(tmp_path, "a", [0.1] * 3), seeded(tmp_path, "b", [0.5] * 3)
    for folder in (*a, *b):
        for path in folder.glob("eval/*/holdout.jsonl"):
            path.write_text(path.read_text().replace(': "p', f': "{folder.name[-1]}p'))
    text = said([*a, *b])
    assert "is lower than" in text and "These runs held out different prompts" in text
    assert "cannot be compared on the same problems. They held out" in said([a[0], b[1]])


def test_a_stage_is_grouped_only_if_the_stages_before_it_agree(tmp_path):
    for seed, rate in enumerate((1, 1, 2)):
        configs = {"warm": {"seed": seed, "rate": rate}, "opd": {"seed": seed}}
        begun = {name: {"command": "train", "config": own} for name, own in configs.items()}
        ledger = {"order": list(begun), "begun": begun}
        workdirs.write(tmp_path / f"r{seed}/config.json", {"stages": ledger})
        for name in begun:
            folder = tmp_path / f"r{seed}/stages/{name}"
            workdirs.run(folder, seed=seed, student={"model": str(folder)})
    names = [line.name for line in lines(sorted(tmp_path.iterdir()))]
    assert names == [
        "r0/warm, r1/warm (2 seeds)",
        "r0/opd, r1/opd (2 seeds)",
        "r2/warm",
        "r2/opd",
    ]


def traced(program, source="text", jax_version="1"):
    return {"program": program, "source": source, "jax_version": jax_version}


def grouped_by_code(root, records, **config):
    """Each record is a seed's. Returns the seeds of each line."""
    for seed, record in enumerate(records):
        folder = workdirs.run(root / str(seed), seed=seed, **config)
        tiny.edit_json(folder / "config.json", **record)
    found = lines(sorted(root.iterdir()))
    return sorted({tuple(own.setting("seed") for own in line.members) for line in found})


@pytest.mark.parametrize(
    "code",
    [
        lambda digest: {"rewards": {"the edit to responses.hook": digest}},
        lambda digest: {"rewards": {"the edit to eval.grader": digest}},
        lambda digest: {"optimizer_fingerprint": traced(digest)},
        lambda digest: {"objective_fingerprint": traced(digest, digest, jax_version=digest)},
        lambda digest: {"tasks": {"a": {}, "b": {"objective_fingerprint": traced(digest)}}},
        lambda digest: {"tasks": {"b": {"rewards": {"the edit to eval.grader": digest}}}},
        lambda digest: {"tasks": {"b": {"prompts_digest": digest}}},
    ],
)
def test_other_code_under_one_name_is_another_experiment(tmp_path, code):
    tasks = {"a": {}, "b": {"environment": {"name": "mine"}}}
    assert grouped_by_code(tmp_path, map(code, "xyx"), tasks=tasks) == [(0, 2), (1,)]
    for name in "01":
        workdirs.hold_out(tmp_path / name, 2, KLS)
    with pytest.raises(opd_jax.UserError, match="not seeds of one experiment"):
        opd_jax.compare([tmp_path / "0", tmp_path / "1"], tmp_path / "0")


def test_repeats_may_differ_in_their_prompts_and_their_jax(tmp_path):
    records = [
        {
            "prompts_digest": program,
            "rewards": {"the edit to the answers of data.source": program},
            "objective_fingerprint": traced(program, jax_version=version),
        }
        for program, version in ("x1", "y2", "z2")
    ]
    assert grouped_by_code(tmp_path, records) == [(0, 1), (2,)]


def test_the_code_of_earlier_stages_counts(tmp_path):
    for seed, (grader, optimiser) in enumerate(("xx", "xx", "yx", "xy")):
        commands = {"data": "write", "warm": "train", "opd": "train"}
        begun = {name: {"command": own, "config": {"seed": seed}} for name, own in commands.items()}
        stages = tmp_path / str(seed) / "stages"
        workdirs.write(
            stages.parent / "config.json", {"stages": {"order": [*begun], "begun": begun}}
        )
        filters = {"drop_wrong": True, "grader": grader, "references_digest": seed}
        workdirs.write(stages / "data/write/record.json", {"filters": filters})
        warm = workdirs.run(stages / "warm", seed=seed)
        tiny.edit_json(warm / "config.json", optimizer_fingerprint=traced(optimiser))
        workdirs.run(stages / "opd", seed=seed)
    found = [line.name for line in lines(sorted(tmp_path.iterdir())) if line.run.stage == "opd"]
    assert found == ["0/opd, 1/opd (2 seeds)", "2/opd", "3/opd"]


def add(folder, model, count, source="sums", **conditions):
    """Leaves what the `eval` command would."""
    scratch = workdirs.run(folder / "scratch")
    workdirs.evaluate(scratch, 0, source, solved(count), **conditions)
    place = (scratch / "eval/0").rename(folder / f"eval/{source}-{count}")
    record = json.loads((place / "evaluation.json").read_text())
    metrics = json.loads((scratch / "metrics.jsonl").read_text().splitlines()[-1])
    workdirs.write(place / "evaluation.json", record | {"model": str(model), "metrics": metrics})


def test_added_evaluations_are_set_against_the_start(tmp_path):
    folder = trained(tmp_path / "run", 40, 50)
    add(folder, folder / "export_best", 70, temperature=0.5)
    workdirs.write(folder / "eval/later/evaluation.json", {"digest": "a"})
    page = opd_jax.report(folder).read_text()
    text = workdirs.text(page, "evaluation")
    assert "Accuracy on sums temperature 0.5 export_best run/eval/sums-70 70.0%" in text
    assert "+30.0 better" in text and "from step 0, which was sampled or graded otherwise" in text
    assert "has not finished" in workdirs.text(page, "omissions")


def test_evaluations_added_to_every_seed_are_pooled(tmp_path):
    folders = seeded(tmp_path, "a", [0.1] * 3, student={"model": "small"})
    for folder, count in zip(folders, (60, 62, 67), strict=True):
        add(folder, "small", 10)
        add(folder, folder / "export", count)
    add(folders[1], "other", 33, "rare")
    text = said(folders, "evaluation")
    assert "export evaluated for each seed 63.0%" in text and "60.0%, 62.0%, 67.0%" in text
    assert "+53.0 better" in text and "from the untrained student" in text
    assert "other a-1/eval/rare-33 33.0%" in text


def rewarded(folder, before, after):
    workdirs.run(folder)
    for step, rewards in ((0, before), (2, after)):
        rows = [
            {"problem": f"p{i}", "correct": reward == 1, "reward": reward}
            for i, reward in enumerate(rewards)
        ]
        workdirs.write(folder / f"eval/{step}/holdout.jsonl", rows)
        accuracy = np.mean([row["correct"] for row in rows])
        workdirs.log(folder, step, {"eval/accuracy": accuracy, "eval/reward": np.mean(rewards)})
    return folder


def test_a_reward_has_no_bounds_and_decides_the_verdict(tmp_path):
    before, after = [-30, -20, -25, -40], [-10, 5, -4, -11]
    (result,) = judged(rewarded(tmp_path / "numbers", before, after))
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert result.headline == "The student improved."
    assert f"+23.8 (95% interval {low:+.3g} to {high:+.3g})" in result.reasons[1]
    (only,) = scores(rewarded(tmp_path / "verdicts", [0, 0, 1], [0, 1, 1]))
    assert only.title == "Held-out accuracy"


def test_a_responses_reward_parts_and_feedback_are_text(tmp_path):
    graded = {"reward": -2.5, "parts": {"<i>": 0.5, "size": -3}, "feedback": "Too <b>long</b>."}
    workdirs.write(workdirs.run(tmp_path) / "rollouts/2.jsonl", [workdirs.response("ab", **graded)])
    text = said(tmp_path, "responses")
    assert "reward -2.5" in text and "parts <i> 0.5, size -3 feedback Too <b>long</b>." in text


def test_a_small_change_takes_a_small_part_of_its_axis(tmp_path, drawn):
    changed = {"eval/kl": (2, 1.94), "rollout/accuracy": (0.9, 0.87), "rollout/reward": (-7, -7.2)}
    changed |= {"rollout/truncated": (0, 0.03)}
    workdirs.run(tmp_path)
    for step in (0, 1):
        workdirs.log(tmp_path, step, {name: values[step] for name, values in changed.items()})
    opd_jax.view(tmp_path, only=list(changed))
    for axes, (before, after) in zip(drawn, changed.values(), strict=True):
        assert abs(after - before) < 0.15 * np.ptp(axes.get_ylim())
        assert axes.get_ylim()[0] <= min(before, after) < max(before, after) <= axes.get_ylim()[1]

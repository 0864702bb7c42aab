"""GRPO, alone and beside distillation, with graders and environments as rewards."""

import functools
import itertools
import json

import jax
import numpy as np
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.data import attempts, grader_identity
from opd_jax.objectives import weighting
from opd_jax.setup.task import set_up
from opd_jax.workdir import record
from tests import reference_methods, tiny
from tests.sources.test_agents import AGENT

GRADED = {
    # A lambda travels by value, so the grader's workers do not import this module's libraries.
    "eval.grader": lambda attempt: attempt.response[:1].isalpha(),
    "rollout.top_p": 1.0,
    "train.updates_per_rollout": 2,
}
GRPO = {"objective.name": "grpo", "teacher.model": ""}


def by_grader(rows):
    decode, rewards = tiny.make_tokenizer().decode, []
    for ids in (row["response_ids"] for row in rows):
        rewards.append(decode(ids[:-1] if ids[-1] in tiny.STOP_IDS else ids)[:1].isalpha())
    return [
        a for group in np.split(np.array(rewards), 3) for a in reference_methods.advantages(group)
    ]


@pytest.fixture(scope="module")
def run(pair, tmp_path_factory):
    changes = {"steps": 60, "optimizer.learning_rate": 3e-3, "rollout.max_new_tokens": 4}
    config, workdir = pair.config(GRPO | GRADED | changes), tmp_path_factory.mktemp("grpo")
    return config, workdir, opd_jax.train(config, workdir)


def test_grpo_equals_the_reference(run):
    replay = reference_methods.assert_replays(*run, steps=4, advantages_of=by_grader)
    assert min(replay.ratios) < 0.8 and max(replay.ratios) > 1.2


def test_grpo_raises_the_reward(run):
    rewards = [row["rollout/reward"] for row in run[2].metrics]
    assert np.mean(rewards[:4]) < 0.4 and np.mean(rewards[-10:]) > 0.85


def test_groups_with_equal_rewards_give_no_gradient(run):
    tied = [row for row in run[2].metrics if row["rollout/tied_groups"] == 1]
    assert tied and all(row["train/grad_norm"] == row["train/loss"] == 0 for row in tied)
    assert run[2].metrics[-1]["train/skipped_updates"] == 0


def test_a_run_does_not_resume_with_other_rewards(pair, tmp_path):
    def answered(answer):
        rows = [{"prompt": text, "answer": answer} for text in tiny.PROMPTS]
        return {"data.source": str(tiny.write_jsonl(tmp_path / f"{answer}.jsonl", rows))}

    changes = GRPO | GRADED | answered(1) | {"steps": 1, "rollout.max_new_tokens": 4}
    opd_jax.train(pair.config(changes), tmp_path / "run")
    for other, cause in (({"eval.grader": None}, "eval.grader"), (answered(2), "answers of data")):
        with pytest.raises(opd_jax.UserError, match=f"rewards would change .*{cause}"):
            opd_jax.train(pair.config(changes | other), tmp_path / "run")
    longer = pair.config(changes | {"steps": 2, "eval.samples": 3})
    assert len(opd_jax.train(longer, tmp_path / "run").metrics) == 2

    path = tmp_path / "run/config.json"
    saved = json.loads(path.read_text())
    saved["rewards"]["the edit to eval.grader"] = "built-in"
    path.write_text(json.dumps(saved))
    with pytest.raises(opd_jax.UserError, match=r"earlier version of the built-in.*opd export"):
        opd_jax.train(pair.config(changes | {"eval.grader": None}), tmp_path / "run")


def longer_than(least):
    grader = functools.partial(
        lambda n, attempt: len(attempt.response) > n and bool(attempt.row), least
    )
    return {"eval.grader": grader}


def test_a_resume_sees_what_is_bound_to_a_grader(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(attempts, "try_grader", lambda *_: [])
    saved, same, edited = (
        set_up(validation.resolve(pair.config(GRPO | longer_than(n)))).record() for n in (3, 3, 4)
    )
    record.require_same_run(tmp_path, saved, same)
    with pytest.raises(opd_jax.UserError, match=r"rewards would change .*eval\.grader"):
        record.require_same_run(tmp_path, saved, edited)


@pytest.mark.slow
def test_a_run_that_did_not_look_into_its_partial_grader_goes_on(
    pair, tmp_path, monkeypatch, capsys
):
    source = tiny.write_jsonl(tmp_path / "a.jsonl", [{"question": "what?", "answer": "1"}] * 2)
    changes = longer_than(99) | {"objective.reward_weight": 0.5, "rollout.max_new_tokens": 4}
    changes |= {"eval.sources": str(source), "eval.every": 1, "eval.teacher": True}
    changes |= {"checkpoint.best": "eval/a/pass@1"}
    run = tmp_path / "run"
    with monkeypatch.context() as patched:
        # The first release gave every partial this label.
        patched.setattr(grader_identity, "label", lambda _: "partial 8ce86a6a")
        patched.setattr(grader_identity, "reads_rows", lambda _: False)
        opd_jax.train(pair.config(changes | {"steps": 1}), run)
    capsys.readouterr()
    opd_jax.train(pair.config(changes | {"steps": 2}), run)
    said = "".join(capsys.readouterr())
    assert "Resuming" in said and "from the grader" not in said and "No gap recovery" not in said
    assert "best eval/a/pass@1 is 0, at step 0" in said
    with pytest.raises(opd_jax.UserError, match=r"rewards would change .*eval\.grader"):
        opd_jax.train(pair.config(changes | longer_than(4) | {"steps": 3}), run)


def test_a_response_without_a_reward_does_not_count_for_its_group():
    nan = np.nan
    rewards = np.array([[1, nan, 0.5, 0], [0.1, 0.1, 0.1, nan], [nan, 1, nan, nan], [nan] * 4])
    first = np.insert(reference_methods.advantages([1, 0.5, 0]), 1, 0)
    np.testing.assert_allclose(weighting.advantages(rewards)[0], first, rtol=1e-6)
    assert not weighting.advantages(rewards)[1:].any()


def test_sft_and_grpo_on_dense_logits():
    logits, tokens = np.log([[[0.5, 0.3, 0.2]] * 2] * 2), np.array([[0, 1], [2, -100]])
    losses = opd_jax.token_loss("sft", student_logits=logits, tokens=tokens)
    np.testing.assert_allclose(losses, -np.log([[0.5, 0.3], [0.2, 1]]), rtol=1e-6)

    def total(logits):
        given = {"tokens": tokens, "advantages": np.array([[2.0], [-1.0]])}
        return opd_jax.token_loss("grpo", student_logits=logits, **given).sum()

    expected = (np.exp(logits) - np.eye(3)[tokens.clip(0)]) * np.array([[2, 2], [-1, 0]])[..., None]
    np.testing.assert_allclose(jax.grad(total)(logits), expected, atol=1e-6)


def by_score(rows):
    scores = {row["episode"]: row["score"] for row in rows}
    groups = [reference_methods.advantages([scores[i], scores[i + 1]]) for i in range(0, 6, 2)]
    by_episode = list(itertools.chain(*groups))
    assert any(by_episode)
    return [by_episode[row["episode"]] for row in rows]


def test_a_weighted_sum_in_an_environment_equals_the_reference(pair, tmp_path):
    weights = {"objective.weight": 0.3, "objective.reward_weight": 2.0, "seed": 1}
    config = pair.config(
        AGENT | weights | {"eval.every": 0, "steps": 1, "environment.max_turns": 3}
    )
    result = opd_jax.train(config, tmp_path)
    reference_methods.assert_replays(config, tmp_path, result, advantages_of=by_score)
    (row,) = result.metrics
    assert row["objective/distillation"] > 0 and row["rollout/reward"] == row["episodes/score"]


@pytest.mark.slow
def test_a_weighted_sum_with_a_grader_equals_the_reference(pair, tmp_path):
    weights = {"objective.name": "sampled", "objective.reward_weight": 0.5, "eval.every": 2}
    config = pair.config(GRADED | weights | {"checkpoint.best": "eval/accuracy"})
    result = opd_jax.train(config, tmp_path)
    reference_methods.assert_replays(config, tmp_path, result, advantages_of=by_grader)
    texts = [row["response"] for row in tiny.read_jsonl(tmp_path / "eval/2/holdout.jsonl")]
    assert result.metrics[-1]["eval/accuracy"] <= np.mean([text[:1].isalpha() for text in texts])


def test_a_reward_needs_something_to_grade(pair, tmp_path):
    with pytest.raises(opd_jax.UserError, match=r"data\.answer_key"):
        opd_jax.train(pair.config(GRPO), tmp_path)

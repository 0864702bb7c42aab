"""A hook between sampling and scoring, as SDPO uses it."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import opd_jax
from opd_jax.config import validation
from opd_jax.setup.task import set_up
from tests import reference_methods, tiny

SDPO = opd_jax.load_config("configs/sdpo.py")
OF_SDPO = {
    key: SDPO[key]
    for key in ("responses.hook", "teacher.weights", "objective.name", "objective.support")
} | {"teacher.model": "", "teacher.ema_decay": 0.5, "responses.max_context_tokens": 96}
# A lambda travels by value, so the grader's workers do not import this module's libraries.
GRADED = {"eval.grader": lambda attempt: attempt.response[:1].isalpha()}


def text_of(row):
    ids = row["response_ids"]
    return tiny.make_tokenizer().decode(ids[:-1] if ids[-1] in tiny.STOP_IDS else ids)


def test_sdpo_equals_pytorch(pair, tmp_path):
    config = pair.config(OF_SDPO | GRADED | {"train.updates_per_rollout": 2})
    result = opd_jax.train(config, tmp_path)
    reference_methods.assert_replays(config, tmp_path, result)

    rows = [row for n in (1, 2) for row in tiny.read_jsonl(tmp_path / f"rollouts/{n}.jsonl")]
    assert {row["weight"] for row in rows} == {0, 1}
    for index, row in enumerate(rows):
        group = range(index - index % 4, index - index % 4 + 4)
        right = [text for n in group if n != index and (text := text_of(rows[n]))[:1].isalpha()]
        told = (
            f"\n\nThis solution is right:\n\n{right[0]}\n\nNow solve it yourself." if right else ""
        )
        expected = row["prompt"].replace("?<|im_end|>", f"?{told}<|im_end|>")
        assert tiny.make_tokenizer().decode(row["teacher_prompt_ids"]) == expected
        assert row["weight"] == bool(right)
    assert result.metrics[0]["rollout/weight"] == np.mean([row["weight"] for row in rows[:12]])


@opd_jax.objective("vocabulary", "reward", "weight")
def by_reward(x):
    return (x.reward - x.weight * x.has_reward) * jnp.exp(x.log_q_all) @ x.log_p_all


def weighing(group):
    return [opd_jax.Guidance("hint " * 20 * n, n - 1.5) for n in range(len(group.responses))]


def by_length(rows):
    lengths = np.array([len(text_of(row)) / 4 for row in rows]).reshape(-1, 4)
    return [a for group in lengths for a in reference_methods.advantages(group)]


@pytest.mark.slow
def test_an_objective_reads_rewards_and_weights_which_spare_the_added_grpo(pair, tmp_path, capsys):
    changes = {
        "objective.name": by_reward,
        "objective.reward_weight": 0.5,
        "responses.hook": weighing,
        "responses.max_context_tokens": 90,
        "eval.grader": lambda attempt: len(attempt.response) / 4,
    }
    config = pair.config(changes)
    result = opd_jax.train(config, tmp_path)

    def own_loss(log_p, log_q, log_ref, y, row):
        return (len(text_of(row)) / 4 - row["weight"]) * log_q.exp() @ log_p

    options = {"own_loss": own_loss, "advantages_of": by_length}
    reference_methods.assert_replays(config, tmp_path, result, **options)
    rows = tiny.read_jsonl(tmp_path / "rollouts/1.jsonl")
    assert [row["weight"] for row in rows] == [-1.5, -0.5, 0.5, 1.5] * 3
    assert "Raise responses.max_context_tokens" in capsys.readouterr().err

    edited = changes | {"steps": 3, "responses.hook": lambda group: weighing(group)[::-1]}
    edited["responses.hook"].__name__ = "weighing"
    with pytest.raises(opd_jax.UserError, match=r"edit to responses\.hook"):
        opd_jax.train(pair.config(edited), tmp_path)


@pytest.mark.slow
def test_carried_groups_reach_the_hook_whole(pair, tmp_path):
    def naming(group):
        assert len(group.responses) == 4
        return [opd_jax.Guidance(group.prompt, len(own.text)) for own in group.responses]

    changes = {"responses.hook": naming, "rollout.max_age": 2, "rollout.slots": 6, "steps": 4}
    opd_jax.train(pair.config(changes), tmp_path)
    for row in tiny.read_jsonl(tmp_path / "rollouts/4.jsonl"):
        assert row["context"] in row["prompt"] and row["weight"] == len(text_of(row))
        assert tiny.make_tokenizer().decode(row["teacher_prompt_ids"]).count(row["context"]) == 2


def fails_at(step, group):
    return [opd_jax.Guidance(weight=1 / (step - group.step)) for _ in group.responses]


@pytest.mark.slow
def test_a_hook_that_fails_later_loses_no_step(pair, tmp_path):
    failing, mended = (
        {"responses.hook": functools.partial(fails_at, step), "steps": 3} for step in (3, 9)
    )
    with pytest.raises(opd_jax.UserError, match=r"ZeroDivisionError.* Step 2 has a checkpoint"):
        opd_jax.train(pair.config(failing), tmp_path / "run")
    with pytest.raises(opd_jax.UserError, match=r"edit to responses\.hook.*fork_from"):
        opd_jax.train(pair.config(mended), tmp_path / "run")
    forked = pair.config(mended | {"fork_from": str(tmp_path / "run")})
    assert opd_jax.train(forked, tmp_path / "fork").metrics[-1]["rollout/weight"] == 1 / 6


def of_ungraded(group):
    assert not group.step or all(own.reward is None for own in group.responses)
    return [opd_jax.Guidance("hint", len(own.text)) for own in group.responses]


@pytest.mark.slow
def test_a_hook_without_grades_resumes_as_if_unbroken(pair, tmp_path):
    changes = GRADED | {"responses.hook": of_ungraded, "eval.grade": False}
    unbroken = opd_jax.train(pair.config(changes), tmp_path / "unbroken")
    opd_jax.train(pair.config(changes), tmp_path / "run", [lambda event: event.stop()])
    with pytest.raises(opd_jax.UserError, match=r"rewards would change with eval\.grade\b"):
        opd_jax.train(pair.config(changes | {"eval.grade": True}), tmp_path / "run")
    resumed = opd_jax.train(pair.config(changes), tmp_path / "run")
    assert len(resumed.metrics) == len(unbroken.metrics) > 1
    first, second = (own.export_path / "model.safetensors" for own in (unbroken, resumed))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.slow
def test_the_doctor_accepts_sdpo_and_a_grader_that_reads_only_numbers(pair, tmp_path):
    result = opd_jax.doctor(pair.config(OF_SDPO | GRADED | {"doctor.problems": 3}), tmp_path)
    assert [f.severity for f in result.findings if f.kind == "nothing_to_teach"] == ["info"]
    strict = {"eval.grader": lambda attempt: float(attempt.response.split()[-1]) > 0}
    assert set_up(validation.resolve(pair.config(OF_SDPO | strict))).method.informs_teacher


def fails_on_a_right_response(group):
    return [opd_jax.Guidance(own.txt if own.correct else "") for own in group.responses]


@pytest.mark.parametrize(
    ("hook", "said"),
    [
        (fails_on_a_right_response, r"test_guided\.py, line \d+: AttributeError.*txt"),
        (lambda group: None, r"test_guided\.py, line \d+\) must return one .* 4 responses"),
        (lambda group: [opd_jax.Guidance(None)] * 4, r"test_guided\.py, line \d+\) .* Give text"),
        (lambda group: [opd_jax.Guidance("", np.nan)] * 4, "a finite number"),
    ],
)
def test_a_mistake_is_told_before_weights_load(pair, hook, said, tmp_path, monkeypatch):
    monkeypatch.delattr("opd_jax.models.importing.load")
    changes = {"responses.hook": hook}
    if hook is fails_on_a_right_response:
        changes |= GRADED
    with pytest.raises(opd_jax.UserError, match=said):
        opd_jax.train(pair.config(changes), tmp_path)


def test_a_hook_is_for_the_students_responses_to_prompts(pair, tmp_path):
    for changes in ({"responses.writer": "teacher"}, {"environment.name": "webshop"}):
        with pytest.raises(opd_jax.UserError, match=r"responses\.hook"):
            opd_jax.train(pair.config(changes | {"responses.hook": weighing}), tmp_path)

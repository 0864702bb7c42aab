"""Whole runs, replayed from their saved rollouts by an independent implementation."""

import numpy as np
import pytest
import transformers

import opd_jax
from tests import reference, tiny

CASES = {
    "the recipe": ({}, [1e-3, 1e-3]),
    "two updates that split a group, masks, sequence means": (
        {
            "train.updates_per_rollout": 2,
            "train.microbatch_tokens": 48,
            "objective.reduction": "sequence",
            "mask.stop": "mask",
            "mask.strings": ("h", "i", "k", "r", "t", "n"),
            "mask.tokens": tuple(range(20, 60)),
            "optimizer.weight_decay": 0.5,
        },
        [1e-3, 1e-3],
    ),
    "temperature, remat, one-row micro-batches, few slots, warm-up, no clipping": (
        {
            "rollout.temperature": 0.6,
            "rollout.slots": 5,
            "train.microbatch_tokens": 1,
            "train.remat": True,
            "optimizer.warmup_steps": 4,
            "optimizer.clip_norm": 0,
        },
        [2.5e-4, 5e-4],
    ),
    "greedy, an untied student, one response a prompt": (
        {"rollout.temperature": 0, "rollout.group_size": 1, "swap": True},
        [1e-3, 1e-3],
    ),
}


@pytest.fixture(scope="module", params=CASES)
def run(request, pair, tmp_path_factory):
    changes, rates = CASES[request.param]
    changes = dict(changes)
    if changes.pop("swap", False):
        pair = tiny.Pair(pair.teacher, pair.student, pair.data)
    config, workdir = pair.config(changes), tmp_path_factory.mktemp("run")
    return config, workdir, rates, opd_jax.train(config, workdir)


def test_loss_gradient_norm_and_change_of_weights(run):
    config, workdir, rates, result = run
    expected, history = reference.replay(config, workdir, rates)

    logged = [[row["train/loss"], row["train/grad_norm"]] for row in result.metrics]
    np.testing.assert_allclose(logged, history, rtol=1e-4)
    assert [row["train/learning_rate"] for row in result.metrics] == pytest.approx(rates)
    start, exported = reference.load(config.student.model), reference.load(result.export_path)
    assert reference.change_error(start, expected, exported) < 5e-3


def test_saved_logprobs_and_entropy(run):
    config, workdir, _, result = run
    student, teacher = reference.load(config.student.model), reference.load(config.teacher.model)
    entropies = []
    for row in tiny.read_jsonl(workdir / "rollouts" / "1.jsonl"):
        ours, theirs = (
            (logits.detach() / (config.rollout.temperature or 1)).log_softmax(-1).numpy()
            for logits in reference.both_logits(student, teacher, row)
        )
        sampled = np.arange(len(ours)), row["response_ids"]
        np.testing.assert_allclose(row["student_logprobs"], ours[sampled], atol=1e-4)
        np.testing.assert_allclose(row["teacher_logprobs"], theirs[sampled], atol=1e-4)
        entropies += list(-(np.exp(ours) * ours).sum(-1))
    assert result.metrics[0]["rollout/entropy"] == pytest.approx(np.mean(entropies), rel=1e-4)
    assert max(row["signal/sampler_logprob_gap"] for row in result.metrics) < 1e-4


def test_each_model_sees_the_problem_in_its_own_template(run):
    config, workdir, _, _ = run
    rendered = [
        [
            tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True
            )["input_ids"]
            for prompt in tiny.PROMPTS
        ]
        for tokenizer in map(
            transformers.AutoTokenizer.from_pretrained, (config.student.model, config.teacher.model)
        )
    ]
    for row in tiny.read_jsonl(workdir / "rollouts" / "1.jsonl"):
        assert (row["prompt_ids"], row["teacher_prompt_ids"]) in zip(*rendered, strict=True)
        assert row["prompt_ids"] != row["teacher_prompt_ids"]


def test_responses_end_at_a_stop_token_or_at_the_cap(run):
    config, workdir, _, result = run
    rows = tiny.read_jsonl(workdir / "rollouts" / "1.jsonl")
    stopped = [row["response_ids"][-1] in tiny.STOP_IDS for row in rows]
    for row, has_stop in zip(rows, stopped, strict=True):
        assert max(row["response_ids"]) < tiny.TOKENS
        assert not set(row["response_ids"][:-1]) & set(tiny.STOP_IDS)
        assert has_stop or len(row["response_ids"]) == config.rollout.max_new_tokens
    assert result.metrics[0]["rollout/truncated"] == pytest.approx(1 - np.mean(stopped))
    if config.rollout.temperature:
        assert 0 < sum(stopped) < len(rows)
        # The replay scores these ids, so it covers text that would be tokenised another way.
        encode = tiny.make_tokenizer().encode
        assert any(encode(row["response"]) != row["response_ids"] for row in rows)


def test_the_saved_mask_is_the_configured_one(run):
    config, workdir, _, _ = run
    spell = tiny.make_tokenizer().decode
    listed = {*config.mask.tokens, *(tiny.STOP_IDS if config.mask.stop == "mask" else ())}
    # These strings are single letters, so each token can be judged on its own.
    lettered = {i for i in range(tiny.TOKENS) if set(spell(i)) & set(config.mask.strings)}
    seen = set()
    for step in (1, 2):
        for row in tiny.read_jsonl(workdir / "rollouts" / f"{step}.jsonl"):
            assert row["loss_mask"] == [i not in listed | lettered for i in row["response_ids"]]
            seen.update(row["response_ids"])
    assert bool(seen & lettered - listed) == bool(config.mask.strings)

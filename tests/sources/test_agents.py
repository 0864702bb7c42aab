"""Runs in an environment, replayed from their saved turns as single rows."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import opd_jax
from opd_jax.config import schema
from opd_jax.sampling import generator, playing
from tests import corridor, reference, tiny
from tests.hosts import clusters
from tests.step.test_equivalence import assert_same_run, train_on_eight_devices

AGENT = {
    "environment.name": f"{Path(corridor.__file__)}:Corridor",
    "environment.max_turns": 4,
    "environment.workers": 1,
    "environment.eval_games": 4,
    # It has room for one entry of history, and not for two.
    "data.max_prompt_tokens": 40,
    "rollout.prompts": 3,
    "rollout.group_size": 2,
    "rollout.max_new_tokens": 8,
    "train.updates_per_rollout": 2,
    "train.microbatch_tokens": 3 * 48,
    "eval.every": 2,
    "eval.samples": 2,
}


@pytest.fixture(scope="module")
def run(pair, tmp_path_factory):
    config, workdir = pair.config(AGENT), tmp_path_factory.mktemp("agent")
    return config, workdir, opd_jax.train(config, workdir)


def episodes_of(workdir, step):
    rows = tiny.read_jsonl(workdir / "rollouts" / f"{step}.jsonl")
    return [list(group) for _, group in itertools.groupby(rows, lambda row: row["episode"])]


def assert_replays(config, workdir, result, update_loss=reference.update_loss):
    expected, history = reference.replay(config, workdir, [1e-3] * config.steps, update_loss)
    steps = [row for row in result.metrics if row["step"]]
    logged = [[row["train/loss"], row["train/grad_norm"]] for row in steps]
    np.testing.assert_allclose(logged, history, rtol=1e-4)
    start, exported = reference.load(config.student.model), reference.load(result.export_path)
    assert reference.change_error(start, expected, exported) < 5e-3


def test_the_update_is_that_of_the_turns_as_single_rows(run):
    assert_replays(*run)
    assert max(row.get("signal/sampler_logprob_gap", 0) for row in run[2].metrics) < 1e-4


def test_turns_are_what_the_environment_gives_for_the_saved_responses(run):
    _, workdir, result = run
    episodes, decode = episodes_of(workdir, 1), tiny.make_tokenizer().decode
    assert len(episodes) == 6 and len({len(episode) for episode in episodes}) > 1
    assert [e[0]["seed"] for e in episodes[::2]] == [e[0]["seed"] for e in episodes[1::2]]
    valid, solved = [], []
    for episode in episodes:
        environment = corridor.Corridor()
        seen = [environment.reset(episode[0]["seed"])]
        for turn, row in enumerate(episode):
            assert not seen[-1].success
            history = f"<{seen[-2].text}>" if turn else ""
            assert f"user\n{history}{turn}: {seen[-1].text}<|im_end|>" in row["prompt"]
            ids = row["response_ids"]
            action = environment.parse(decode(ids[:-1] if ids[-1] in tiny.STOP_IDS else ids))
            seen.append(environment.step(action))
            assert (row["observation"], row["valid"]) == (seen[-1].text, seen[-1].valid)
            valid.append(row["valid"])
        assert seen[-1].success or len(episode) == 4
        solved.append(seen[-1].success)

    logged = result.metrics[1]
    assert 0 < logged["episodes/invalid_actions"] == pytest.approx(1 - np.mean(valid))
    assert logged["episodes/success"] == pytest.approx(np.mean(solved))
    shortened = sum(max(len(episode) - 2, 0) for episode in episodes)
    assert 0 < logged["episodes/shortened_prompts"] == pytest.approx(shortened / len(valid))


def test_each_episode_and_turn_has_randomness_of_its_own(run):
    responses = [tuple(row["response_ids"]) for e in episodes_of(run[1], 1) for row in e]
    longer = [response for response in responses if len(response) > 2]
    assert len(set(longer)) == len(longer) > 6


def test_evaluation_reports_success_by_kind(run):
    _, workdir, result = run
    rows = tiny.read_jsonl(workdir / "eval" / "2" / "episodes.jsonl")
    assert [(row["seed"], row["sample"]) for row in rows] == list(np.ndindex(4, 2))
    for kind in ("short", "long"):
        share = np.mean([row["success"] for row in rows if row["kind"] == kind])
        assert result.metrics[-1][f"eval/episodes/success_{kind}"] == pytest.approx(share)
    difference = opd_jax.compare(workdir / "eval/0", workdir / "eval/2")["episodes"]["success"]
    before, after = (result.metrics[i]["eval/episodes/success"] for i in (0, -1))
    assert difference.value == pytest.approx(after - before)


def test_eval_plays_the_same_episodes_without_a_teacher(run, pair, tmp_path):
    result = opd_jax.evaluate(pair.config(AGENT | {"teacher.model": ""}), tmp_path)
    played, in_training = (
        tiny.read_jsonl(folder / "episodes.jsonl") for folder in (result.path, run[1] / "eval/0")
    )
    assert played == in_training


def test_another_environment_is_refused(run, pair):
    changed = pair.config(AGENT | {"environment.history": 1})
    with pytest.raises(opd_jax.UserError, match=r"environment\.history was 2 and is now 1"):
        opd_jax.train(changed, run[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment.name": corridor.Broken}, "typo"),
        ({"data.max_prompt_tokens": 8}, "Raise data.max"),
    ],
)
def test_an_environment_that_never_starts_is_refused_at_once(pair, tmp_path, changes, message):
    with pytest.raises(opd_jax.UserError, match=f"None of 16 episodes.*{message}"):
        opd_jax.train(pair.config(AGENT | changes | {"eval.every": 0}), tmp_path)
    assert not (tmp_path / "config.json").exists()


def test_few_shapes_cover_every_turn():
    lengths = {longest: generator.fitted_width(longest, 2048) for longest in range(1, 2049)}
    sampling = schema.Sampling(prompts=32, group_size=4)
    counts = {running: playing.of_turn(sampling, running).rows for running in range(1, 129)}
    assert set(lengths.values()) == {512, 1024, 2048} and set(counts.values()) == {32, 128}
    assert all(shape >= real for real, shape in [*lengths.items(), *counts.items()])


@pytest.mark.slow
def test_resuming_is_exact(run, pair, tmp_path):
    opd_jax.train(pair.config(AGENT | {"steps": 1}), tmp_path)
    opd_jax.train(pair.config(AGENT | {"environment.workers": 2}), tmp_path)
    for name in ("export/model.safetensors", "rollouts/2.jsonl", "eval/2/episodes.jsonl"):
        assert (tmp_path / name).read_bytes() == (run[1] / name).read_bytes()


@pytest.mark.slow
def test_lost_episodes_keep_their_turns_and_the_run_goes_on(pair, tmp_path, capfd):
    changes = {"environment.options": {"crash_at": 1}, "eval.every": 0, "rollout.prompts": 8}
    config = pair.config(AGENT | changes | {"objective.reduction": "sum"})
    result = opd_jax.train(config, tmp_path)
    lost = [e for e in episodes_of(tmp_path, 1) if e[-1]["failure"]]
    assert 0 < len(lost) == result.metrics[0]["episodes/failed"] < 16
    assert "were lost to their environment" in capfd.readouterr().err

    def summed(student, teacher, rows, config):
        by_row = [reference.update_loss(student, teacher, [row], config) for row in rows]
        return sum(x * len(row["loss_mask"]) for x, row in zip(by_row, rows, strict=True)) / len(
            rows
        )

    assert_replays(config, tmp_path, result, summed)


@pytest.mark.slow
def test_steps_with_no_turn_change_nothing_and_end_the_run(pair, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(playing.Player, "require_a_start", lambda *_: None)
    config = pair.config(AGENT | {"data.max_prompt_tokens": 8, "steps": 6, "eval.every": 0})
    with pytest.raises(
        opd_jax.UserError, match="in the last 3 steps, the environment gave no turn"
    ):
        opd_jax.train(config, tmp_path)
    last = tiny.read_jsonl(tmp_path / "metrics.jsonl")[0]
    assert (last["episodes/overflowed"], last["train/skipped_updates"]) == (6, 2)
    assert last["train/loss"] is None and "Raise data.max_prompt_tokens" in capfd.readouterr().err


@pytest.mark.slow
def test_a_mesh_waves_and_byte_alignment_change_nothing(run, pair, tmp_path):
    mesh = {"mesh.data": 2, "mesh.tensor": 2, "rollout.slots": 4}
    both_heads = {"objective.name": "topk_tail_bucket", "objective.support": "union"}
    runs = {"mesh": mesh, "ids": both_heads, "bytes": both_heads | {"vocabulary.match": "bytes"}}
    train_on_eight_devices(
        [(str(tmp_path / n), pair.overrides(AGENT | c)) for n, c in runs.items()]
    )
    assert_same_run(pair, run[1], tmp_path / "mesh", "eval/episodes/turns")
    assert_same_run(pair, tmp_path / "ids", tmp_path / "bytes", "eval/episodes/turns")


@pytest.mark.slow
def test_shorter_shapes_give_the_same_update(pair, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(generator, "_NARROWEST", 8)
    monkeypatch.setattr(playing, "_FEWEST_EPISODES", 1)
    config = pair.config(AGENT | {"data.max_prompt_tokens": 128, "eval.every": 0})
    assert_replays(config, tmp_path, opd_jax.train(config, tmp_path))
    assert "Compiling again, for prompts or responses of another length" in capfd.readouterr().err


@pytest.mark.slow
def test_two_hosts_share_the_environments_and_give_the_steps_of_one(run, pair, tmp_path):
    command = ["-c", clusters.MAIN, *pair.flags(AGENT), f"--workdir={tmp_path}"]
    with clusters.started(command) as hosts:
        for host in hosts:
            host.ends_with(0)
    assert_same_run(pair, run[1], tmp_path, "eval/episodes/turns")

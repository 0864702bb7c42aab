"""Tiny runs that really fail."""

import dataclasses
import shutil

import pytest
import torch

import opd_jax
from opd_jax import main
from opd_jax.training import loop
from tests import tiny
from tests.hosts import clusters
from tests.hosts.test_hosts import without_timings

HEALTHY = {
    "steps": 30,
    "log.signals": True,
    "log.rollouts_every": 0,
    "optimizer.learning_rate": 3e-3,
}
COLLAPSING = HEALTHY | {"objective.name": "topk_raw", "alarms.ignore": "falling_overlap"}
STOPPING = COLLAPSING | {"alarms.stop": True}


@pytest.fixture(scope="module")
def close_pair(pair, tmp_path_factory):
    """The teacher is the student with some noise, so that they start on one support."""
    model = tiny.make_model("llama", seed=1, vocab_size=272, tie_word_embeddings=True)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = tiny.STOP_IDS
    return dataclasses.replace(
        pair, teacher=tiny.save_model(tmp_path_factory.mktemp("near"), model)
    )


@pytest.fixture(scope="module")
def stopped(close_pair, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    with pytest.raises(opd_jax.Alarmed, match=r"alarms\.ignore=falling_overlap,mass_leaving_"):
        opd_jax.train(close_pair.config(STOPPING), workdir)
    (alarm,) = tiny.read_jsonl(workdir / "alarms.jsonl")
    return workdir, alarm


def test_a_collapse_stops_at_a_checkpoint_and_stays_stopped(close_pair, stopped, monkeypatch):
    workdir, alarm = stopped
    assert alarm["kind"] == "mass_leaving_support"
    assert tiny.read_jsonl(workdir / "metrics.jsonl")[-1]["step"] == alarm["step"] < 30
    assert (workdir / "checkpoints" / str(alarm["step"])).is_dir()

    monkeypatch.setattr(loop, "Trainer", None)
    assert main.main([*close_pair.flags(STOPPING), f"--workdir={workdir}"]) == 2


@pytest.mark.slow
def test_the_fix_gives_a_run_with_no_alarm(close_pair, stopped, tmp_path):
    fixed = STOPPING | stopped[1]["fix"] | {"alarms.ignore": ()}
    assert len(opd_jax.train(close_pair.config(fixed), tmp_path).metrics) == 30
    assert not (tmp_path / "alarms.jsonl").exists()


@pytest.mark.slow
def test_going_on_gives_the_unbroken_run(close_pair, stopped, tmp_path, capsys):
    whole = opd_jax.train(close_pair.config(COLLAPSING), tmp_path / "whole")
    assert capsys.readouterr().err.count("warning: Alarm mass_leaving_support") == 1
    workdir = shutil.copytree(stopped[0], tmp_path / "resumed")
    ignoring = STOPPING | {"alarms.ignore": "falling_overlap,mass_leaving_support"}
    resumed = opd_jax.train(close_pair.config(ignoring), workdir)

    assert "Alarm" not in capsys.readouterr().err
    assert without_timings(resumed.metrics) == without_timings(whole.metrics)
    for folder in (workdir, tmp_path / "whole"):
        assert tiny.read_jsonl(folder / "alarms.jsonl") == [stopped[1]]


@pytest.mark.slow
def test_it_stops_a_run_in_stages(close_pair, tmp_path):
    stages = {"stages.a.order": 1, "stages.b.order": 2, "stages.b.student.model": "stage:a"}
    with pytest.raises(opd_jax.UserError, match=r"In the stage a: alarms\.stop ended"):
        opd_jax.train(close_pair.config(STOPPING | stages), tmp_path)
    assert [path.name for path in (tmp_path / "stages").iterdir()] == ["a"]
    (alarm,) = tiny.read_jsonl(tmp_path / "stages/a/alarms.jsonl")
    assert alarm["fix"] == {"stages.a.objective.name": "reverse_kl"}


@pytest.mark.slow
def test_two_hosts_stop_together(close_pair, tmp_path):
    arguments = ["-c", clusters.MAIN, *close_pair.flags(STOPPING), f"--workdir={tmp_path}"]
    with clusters.started(arguments, devices=1) as hosts:
        for host in hosts:
            host.ends_with(2)
        (alarm,) = tiny.read_jsonl(tmp_path / "alarms.jsonl")
        assert all(f"ended the run after step {alarm['step']}," in host.said for host in hosts)
    assert (tmp_path / "checkpoints" / str(alarm["step"])).is_dir()


@pytest.mark.slow
def test_a_teacher_that_loops_raises_loops(pair, tmp_path):
    model = tiny.make_model("llama", seed=3, vocab_size=272)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):  # It learns to write one token, whatever came before.
        ids = torch.randint(tiny.TOKENS, (16, 48))
        optimiser.zero_grad()
        model(ids, labels=torch.full_like(ids, 64)).loss.backward()
        optimiser.step()
    looping = dataclasses.replace(pair, teacher=tiny.save_model(tmp_path / "looper", model))
    changes = {"objective.name": "forward_kl", "optimizer.learning_rate": 1e-2, "steps": 40}
    opd_jax.train(looping.config(HEALTHY | changes), tmp_path / "run")
    assert [row["kind"] for row in tiny.read_jsonl(tmp_path / "run/alarms.jsonl")] == ["loops"]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["topk", "reverse_kl"])
def test_healthy_runs_raise_none(close_pair, objective, tmp_path):
    changes = {"objective.name": objective, "steps": 100, "optimizer.learning_rate": 1e-3}
    opd_jax.train(close_pair.config(HEALTHY | changes), tmp_path)
    assert not (tmp_path / "alarms.jsonl").exists()

"""Two processes with two devices each, against one process and against an unbroken run."""

import json
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy

import opd_jax
from opd_jax.commands.export import export_checkpoint
from tests import tiny
from tests.hosts import clusters
from tests.training.test_resume import contents


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rows = [{"prompt": prompt, "answer": index} for index, prompt in enumerate(tiny.PROMPTS)]
    data = tiny.write_jsonl(tmp_path_factory.mktemp("data") / "answered.jsonl", rows)
    return {"steps": 5, "checkpoint.every": 2, "data.source": str(data)}


@pytest.fixture(scope="module")
def folder(pair, run, tmp_path_factory):
    """What on_each_host.py leaves. Its first part ends when host 1 is killed in step 4."""
    folder = tmp_path_factory.mktemp("hosts")
    script, overrides = ("-m", "tests.hosts.on_each_host"), json.dumps(pair.overrides(run))
    with clusters.started([*script, "first", folder, overrides]) as (_, second):
        second.ends_with(-signal.SIGKILL)
    with clusters.started([*script, "second", folder, overrides]) as hosts:
        for host in hosts:
            host.ends_with(0)
        assert ["step 5/5" in host.said for host in hosts] == [True, False]
    return folder


def noted(folder, name, key="outcome"):
    return [json.loads((folder / f"{name}.{host}.json").read_text())[key] for host in (0, 1)]


def without_timings(rows):
    return [{k: v for k, v in row.items() if not k.startswith("perf/")} for row in rows]


def assert_close(expected, actual):
    wanted, got = (tiny.read_jsonl(path / "metrics.jsonl") for path in (expected, actual))
    assert without_timings(got) == [
        pytest.approx(row, rel=1e-3, abs=1e-5) for row in without_timings(wanted)
    ]
    wanted, got = (
        safetensors.numpy.load_file(p / "export/model.safetensors") for p in (expected, actual)
    )
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-4)


def test_two_hosts_give_the_steps_of_one(pair, run, folder, tmp_path):
    opd_jax.train(pair.config(run), tmp_path)
    assert_close(tmp_path, folder / "unbroken")
    first, second = map(without_timings, noted(folder, "unbroken"))
    assert first == second == without_timings(tiny.read_jsonl(folder / "unbroken/metrics.jsonl"))
    assert "rollout/accuracy" in first[1]


def test_each_host_reads_tokenises_and_grades_its_half(pair, folder):
    files = [model / "model.safetensors" for model in (pair.student, pair.teacher)]
    weights = sum(w.size for file in files for w in safetensors.numpy.load_file(file).values())
    assert noted(folder, "unbroken", "weights_read") == [weights // 2] * 2
    assert noted(folder, "unbroken", "graded") == [5 * 12 // 2] * 2
    # Each prompt is rendered for two models.
    assert noted(folder, "unbroken", "tokenised") == [2 * 12 // 2] * 2


def test_killing_one_host_loses_nothing(folder):
    assert noted(folder, "stopped", "steps")[0][0] == 3
    resumed, unbroken = (noted(folder, name)[0] for name in ("resumed", "unbroken"))
    assert without_timings(resumed) == without_timings(unbroken)
    assert resumed == tiny.read_jsonl(folder / "killed/metrics.jsonl")
    for pattern in ("export/*", "rollouts/*"):
        assert contents(folder / "killed", pattern) == contents(folder / "unbroken", pattern) != {}


def test_sigterm_to_one_host_saves_and_stops_both(folder):
    assert noted(folder, "stopped", "steps") == [[3], [3]]
    for outcome in noted(folder, "stopped"):
        assert outcome.startswith("Stopped: ") and "resumes after step 3" in outcome
    assert noted(folder, "resumed", "steps") == [[4, 5], [4, 5]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_data", "Cannot read the data file missing.jsonl"),
        ("other_data", "Host 1 has read other problems"),
        ("other_seed", "seed is 0 on host 0 and 1 on host 1"),
        ("unshared", "do not share the workdir"),
    ],
)
def test_one_hosts_mistake_is_told_on_both(folder, name, message):
    for outcome in noted(folder, name):
        assert outcome.startswith("UserError: ") and message in outcome


def test_a_checkpoint_of_two_hosts_restores_on_one_device(pair, run, folder, tmp_path):
    workdir = shutil.copytree(folder / "unbroken", tmp_path / "run")
    shutil.rmtree(workdir / "export")
    export_checkpoint(workdir)
    assert contents(workdir, "export/*") == contents(folder / "unbroken", "export/*")

    shutil.rmtree(workdir / "checkpoints/5")
    opd_jax.train(pair.config(run), workdir)
    assert_close(folder / "unbroken", workdir)

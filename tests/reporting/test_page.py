"""The command, the files that it reads, and the figures' numbers."""

import json
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import opd_jax
from opd_jax import main, storage
from opd_jax.reporting import curves, figures, rollouts, runs, verdict
from opd_jax.workdir import lock
from tests import tiny
from tests.reporting import workdirs
from tests.workdir.test_buckets import bucket  # noqa: F401


def sampled(folder, rows=None):
    if rows:
        workdirs.write(folder / "rollouts/1.jsonl", rows)
    (track,) = runs.tracks(runs.read([folder]))
    return track, rollouts.sample(track)


def test_a_running_job_is_read_without_its_lock_jax_or_a_network(tmp_path):
    workdirs.run(tmp_path, steps=400, student={"model": "nobody/nothing"})
    workdirs.write(tmp_path / "rollouts/2.jsonl", [workdirs.response("ab")])
    # Left by a step that a resume will repeat.
    workdirs.write(tmp_path / "rollouts/3.jsonl", [workdirs.response(["stale"])])
    for name in ("metrics.jsonl", "alarms.jsonl", "rollouts/2.jsonl", "doctor.json"):
        with (tmp_path / name).open("ab") as file:
            file.write(b'{"step": 3, "train/lo\xe2')
    program = (
        "import sys\n"
        "sys.addaudithook(lambda name, _: name in ('socket.connect', 'socket.getaddrinfo') "
        "and sys.exit('network'))\n"
        "from opd_jax import main\n"
        "assert main.main(sys.argv[1:]) == 0\n"
        "assert not {'jax', 'torch', 'transformers', 'tensorflow'} & {*sys.modules}\n"
    )
    with lock.held(tmp_path):
        command = [sys.executable, "-c", program, "report", f"--workdir={tmp_path}"]
        subprocess.run(command, check=True, env=os.environ | {"LC_ALL": "C"})
    page = (tmp_path / "report.html").read_text()
    assert "at step 2 of 400" in workdirs.text(page, "verdict")
    assert "Too early to tell" in workdirs.text(page, "verdict")
    assert [[token[0] for token in shown] for shown in workdirs.shown_tokens(page)] == [["a", "b"]]


def test_workdirs_are_compared_with_only_the_settings_that_differ(tmp_path, capsys):
    first = workdirs.run(tmp_path / "a/run", seed=7, objective={"name": "topk"})
    second = workdirs.run(tmp_path / "b/run", seed=7, objective={"name": "jsd"}, lora={"rank": 8})
    for folder in (first, second):
        workdirs.log(folder, 1, {"mine/new": 1.0, "mine/fixed": 3.5})
        workdirs.log(folder, 2, {"mine/new": 2.0, "mine/fixed": 3.5})
        workdirs.evaluate(folder, 0, "sums", [True, False])
    assert main.main(["report", f"--workdir={first}", str(second)]) == 0
    assert str(first / "report.html") in capsys.readouterr().out
    page = (first / "report.html").read_text()
    assert workdirs.text(page, "verdict").endswith(
        "2 settings differ Setting a/run b/run lora.rank not recorded 8 objective.name topk jsd"
    )
    assert page.count('data-metric="mine/new"') == 1
    assert "mine/fixed 3.5 3.5" in workdirs.text(page, "curves")
    assert "eval.teacher=True" in workdirs.text(page, "evaluation")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "missing"], "missing holds no run"),
        (["report", "."], "such as run"),
        (["report", "run", "./run"], "given twice"),
        (["report", "run/config.json"], "holds no run"),
        (["report", "run", "--output=run/metrics.jsonl"], "End its name in .html"),
        (["report", "run", "--output=run/config.json/a.html"], "Cannot write"),
        (["report", "--config=configs/math.py:cpu"], "runs/math-cpu holds no run"),
        (["train", "--output=a.html"], "--output is for report"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    workdirs.run(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert main.main(arguments) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.rglob("*")} == {"run", "config.json", "metrics.jsonl"}


def test_a_staged_run_shows_its_training_stages_in_order(tmp_path):
    begun = {
        "warm": {"command": "train"},
        "data": {"command": "write"},
        "opd": {"command": "train"},
    }
    ledger = {"order": ["data", "warm", "opd", "later"], "begun": begun, "last_trained": "opd"}
    workdirs.write(tmp_path / "run/config.json", {"stages": ledger})
    findings = [
        {"stage": stage, "message": stage, "fix": {f"stages.{stage}.seed": 1}}
        for stage in ("warm", "opd", "later")
    ]
    workdirs.write(tmp_path / "run/doctor.json", {"findings": findings})
    for name, seed in (("warm", 0), ("opd", 1)):
        workdirs.run(tmp_path / "run/stages" / name, seed=seed)
    shown = [
        (track.name, concern.origin, concern.message, concern.fix)
        for track in runs.tracks(runs.read([tmp_path / "run"]))
        for concern in verdict.judge(track, []).concerns
    ]
    assert shown == [
        ("run/warm", "Doctor", "warm", "--config.stages.warm.seed=1"),
        ("run/opd", "Doctor, on the stage later", "later", "--config.stages.later.seed=1"),
        ("run/opd", "Doctor", "opd", ""),
    ]


def test_a_bucket_gives_the_page_that_a_disk_gives(bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(rollouts, "BYTES_A_STEP", 2000)
    folder = workdirs.run(tmp_path / "run")
    rows = [workdirs.response([f"word{i}"], teacher_logprobs=None) for i in range(40)]
    workdirs.write(folder / "rollouts/1.jsonl", rows)
    for step, solved in ((0, 0), (2, 20)):
        workdirs.evaluate(folder, step, "sums", np.arange(30) < solved)
    for path in folder.rglob("*.json*"):
        bucket.put(str(path.relative_to(tmp_path)), path.read_bytes())
    assert str(opd_jax.report("gs://bucket/run")) == "gs://bucket/run/report.html"
    remote, local = (
        bucket.objects["run/report.html"][0].decode(),
        opd_jax.report(folder).read_text(),
    )
    assert remote.partition("<main>")[2] == local.partition("<main>")[2]
    assert "The student improved" in remote and len(workdirs.shown_tokens(remote)) == 3


def test_a_span_of_two_vocabularies_is_compared_as_a_whole(tmp_path):
    row = workdirs.response("abc", [0.5, 0.4, 0.9], [0.1, 1, 0.3], teacher_spans=[0, 2])
    (response,) = sampled(workdirs.run(tmp_path), [row])[1].responses
    assert response.gap_T[response.compared_T] == pytest.approx(np.log([2, 3]))
    assert rollouts.pieces(response, range(2)) == [["a", -1.609, -2.303], "b"]


def test_the_scatter_counts_only_scored_tokens_with_a_loss(tmp_path):
    teacher = [0.25, 0.25, 1.0, 1e-9, None]
    row = workdirs.response("aabcd", 0.5, teacher, loss_mask=[1, 1, 1, 0, 1])
    result = figures.agreement(sampled(workdirs.run(tmp_path), [row])[1])
    assert "67% of 3 tokens" in result.charts[0].reading
    assert result.rewarded == [("b", 1, pytest.approx(math.log(2)))]
    assert result.penalised == [("a", 2, pytest.approx(-2 * math.log(2)))]


def test_the_gap_by_position_comes_from_the_metrics_or_else_the_responses(tmp_path):
    gaps = np.random.default_rng(0).uniform(0, 5, 70)
    row = workdirs.response(["x"] * 70, 1.0, np.exp(-gaps))
    (bins,) = figures.gaps(*sampled(workdirs.run(tmp_path), [row])).values()
    for start, stop in ((0, 16), (16, 64), (64, 70)):
        assert bins.pop(start) == pytest.approx(np.quantile(gaps[start:stop], [0.05, 0.5, 0.95]))
    assert not bins
    workdirs.log(tmp_path, 2, {f"signal/gap_from_16_p{q:02}": q for q in (5, 50, 95)})
    assert figures.gaps(*sampled(tmp_path)) == {"step 2": {16: [5, 50, 95]}}


def test_a_loop_is_found_and_a_restated_line_is_none(tmp_path):
    line = [f"w{i}" for i in range(60)]
    looping = workdirs.response(line[:10] + ["a", "b"] * 12, 0.5, [0.2] * 14 + [0.9] * 20)
    _, sample = sampled(workdirs.run(tmp_path), [workdirs.response(line * 2), looping])
    assert rollouts.longest_loop(sample.responses[:1]) is None
    loop = rollouts.longest_loop(sample.responses)
    assert (loop.start, loop.stop) == (14, 34)
    assert "0.90 inside it, and 0.20 before" in figures.loop_chart(loop).reading


def test_a_thinned_curve_keeps_its_spike(tmp_path):
    rows = [{"step": s, "train/loss": 50.0 if s == 777 else 1.0} for s in range(1, 2001)]
    (track,) = runs.tracks(runs.read([workdirs.run(tmp_path, rows)]))
    axes = curves.drawing.axes()
    curves._plot(axes, track, "train/loss", 100)
    assert len(axes.lines[0].get_xdata()) == 100
    assert axes.dataLim.ymax == 50


@pytest.mark.parametrize("width", [10, 700, 3000])
def test_a_large_file_is_sampled_in_whole_distinct_lines_to_its_end(tmp_path, monkeypatch, width):
    monkeypatch.setattr(rollouts, "BYTES_A_STEP", 8000)
    monkeypatch.setattr(rollouts, "_BLOCK", 100)
    lines = [str(i).encode().ljust(width, b".") for i in range(40_000 // width)]
    (path := tmp_path / "rows").write_bytes(b"\n".join(lines) + b"\n")
    places = [lines.index(line) for line in rollouts._spread(path, path.stat().st_size)]
    assert places == sorted(set(places)) and len(places) >= 7
    assert places[0] == 0 and places[-1] > 0.8 * len(lines)


@pytest.mark.slow
def test_the_papers_run_gives_a_small_page_from_few_bytes(tmp_path, monkeypatch):
    """400 steps of 128 responses of 16,384 tokens, all saved, with 120 metrics."""
    random = np.random.default_rng(0)
    names = ["train/loss", *(f"signal/s{i}" for i in range(119))]
    rows = [{"step": s} | dict(zip(names, random.random(120), strict=True)) for s in range(1, 401)]
    workdirs.run(tmp_path, rows, steps=400)
    tokens = [f" <{i}é" for i in random.integers(0, 50_000, 16_384)]
    line = json.dumps(workdirs.response(tokens, *random.random((2, 16_384)))) + "\n"
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rows").write_text(line * 128)
    for step in range(1, 401):
        (tmp_path / f"rollouts/{step}.jsonl").hardlink_to(tmp_path / "rows")
    sizes, read_range = [], storage.read_range
    monkeypatch.setattr(
        storage,
        "read_range",
        lambda *range_: sizes.append(range_[2] - range_[1]) or read_range(*range_),
    )
    path = opd_jax.report(tmp_path)
    print(f"{path.stat().st_size / 1e6:.1f} MB from {sum(sizes) / 1e6:.0f} MB of rollouts")
    assert path.stat().st_size < 10e6 and 0 < sum(sizes) < 100e6
    left_out = workdirs.text(path.read_text(), "omissions")
    for words in ("4 of 400 saved steps", "only in part", "tokens are left out", "19 more metrics"):
        assert words in left_out


def test_a_long_response_loses_its_middle_and_says_how_much(tmp_path):
    row = workdirs.response([f"<{i}>" for i in range(1000)])
    (response,) = sampled(workdirs.run(tmp_path), [row])[1].responses
    shown = rollouts.show(response, "", 3000)
    assert 2500 < len(rollouts.as_script_data(shown.pieces)) <= 3000
    assert (shown.pieces[0][0], shown.pieces[-1][0]) == ("<0>", "<999>")
    assert shown.left_out in shown.pieces and len(shown.pieces) - 1 + shown.left_out == 1000


@pytest.mark.slow
def test_a_trained_and_resumed_run(pair, tmp_path):
    changes = {"eval.every": 2, "eval.sources": "builtin:sums", "eval.max_problems": 3}
    changes |= {"eval.grader": lambda attempt: len(attempt.response) % 2 == 0}
    for steps in (2, 4):
        opd_jax.train(pair.config(changes | {"steps": steps}), tmp_path)
    page = opd_jax.report(tmp_path).read_text()
    assert "Finished, 4 steps" in workdirs.text(page, "verdict")
    kls = [
        row["eval/kl"] for row in tiny.read_jsonl(tmp_path / "metrics.jsonl") if "eval/kl" in row
    ]
    table = workdirs.text(page, "evaluation")
    cells = (
        re.escape(f"{kls[0]:.3g}"),
        re.escape(f"{kls[-1]:.3g}"),
        f".{abs(kls[-1] - kls[0]):.3g}",
    )
    assert re.search(r" \S+ to \S+ ".join(cells), table)
    assert "unpaired" not in table
    assert re.search(r"Held-out accuracy \w+ .*? points \(95%", workdirs.text(page, "verdict"))
    held = tiny.read_jsonl(tmp_path / "eval/4/holdout.jsonl")
    last = tiny.read_jsonl(tmp_path / "metrics.jsonl")[-1]
    assert 0 < np.mean([row["correct"] for row in held]) == last["eval/accuracy"] < 1
    saved = tiny.read_jsonl(tmp_path / "rollouts/4.jsonl")
    shown = [token[2] for token in workdirs.shown_tokens(page)[0]]
    assert shown in [np.round(row["teacher_logprobs"], 3).tolist() for row in saved]

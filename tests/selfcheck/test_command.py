"""The `selfcheck` command, with its own checks and with planted ones."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from opd_jax import main
from opd_jax.errors import CheckFailed
from opd_jax.selfcheck import command

# The command and its worker both run this first. JAX and Flax import the others themselves.
BARE = """
import importlib.metadata as metadata, re, sys

def needed_by(name):
    lines = [line for line in metadata.requires(name) or () if "extra ==" not in line]
    return {re.match(r"[\\w.-]+", line)[0].lower().replace("_", "-") for line in lines}

installed = metadata.packages_distributions()
names = {name.lower().replace("_", "-") for each in installed.values() for name in each}
kept = {"jax", "flax", "optax", "numpy"}
while more := set().union(*map(needed_by, kept)) & names - kept:
    kept |= more
for module, owners in installed.items():
    if module != "opd_jax" and not kept & {name.lower().replace("_", "-") for name in owners}:
        sys.modules.setdefault(module, None)
assert all(sys.modules[name] is None for name in ("tensorflow", "clu", "ml_collections"))
"""

PLANTED = """
import os, time
from opd_jax.selfcheck import worker
from opd_jax.selfcheck.results import Check, Skipped

def skip():
    raise Skipped("Not here.")

worker.serve(lambda *_: [
    Check("first", lambda result: result.record(size=1.5)),
    Check("hangs", lambda _: time.sleep(1000), seconds=SECONDS),
    Check("dies", lambda _: os._exit(7)),
    Check("raises", lambda _: 1 / 0),
    Check("nan", lambda result: result.at_most(1, error=float("nan"))),
    Check("skips", lambda result: result.require(False, "Wrong.") or skip()),
    Check("last", lambda result: result.at_most(1, error=0.5)),
])
"""


def worker(code):
    return sys.executable, "-c", code


def saved(workdir):
    report = json.loads((workdir / "selfcheck.json").read_text())
    return report, {check["name"]: check for check in report["checks"]}


QUICK = "attention,step/sampler_gap,layers/experts,layers/delta_rule,ceilings,token"


@pytest.mark.parametrize("only", [[f"--only={QUICK}"], pytest.param([], marks=pytest.mark.slow)])
def test_every_check_passes_with_only_jax_flax_optax_and_numpy(tmp_path, only):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    ran = subprocess.run(
        [
            sys.executable,
            "-m",
            "opd_jax.main",
            "selfcheck",
            "--tiny",
            f"--workdir={tmp_path}",
            *only,
        ],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0 and "sitecustomize" not in ran.stderr, ran.stdout + ran.stderr
    report, checks = saved(tmp_path)
    assert report["device"]["count"] == 2 and ran.stdout.splitlines()[-1].startswith("Passed")
    assert [name for name, check in checks.items() if not check["passed"]] == [
        "attention/sequence/cudnn",
        "attention/decode/cudnn",
    ]
    assert all(check["figures"] for check in checks.values() if check["passed"])
    groups = {"attention", "step", "layers", "ceilings", "token"}
    groups |= set() if only else {"passes", "recipe"}
    assert {name.split("/")[0] for name in checks} == groups


@pytest.mark.slow
def test_it_finds_a_broken_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    code = (
        "from tests import broken_kernel; broken_kernel.plant()\n"
        "from opd_jax.selfcheck import worker; worker.serve()"
    )
    only = "attention/sequence/plain,attention/decode,step/sampler_gap"
    with pytest.raises(CheckFailed, match="decode/plain, attention/decode/tpu, step/sampler_gap"):
        command.run(tmp_path, tiny=True, minutes=None, only=only, worker=worker(code))
    assert saved(tmp_path)[1]["attention/sequence/plain"]["passed"]


@pytest.mark.slow
def test_it_finds_carried_responses_whose_keys_are_out_of_place(tmp_path):
    code = (
        "from opd_jax.sampling import prefill; new = prefill.Arrivals\n"
        "prefill.Arrivals = lambda *own: new(*own[:-1], own[-1] + (own[-1] > 0))\n"
        "from opd_jax.selfcheck import worker; worker.serve()"
    )
    with pytest.raises(CheckFailed, match="step/long_tail"):
        command.run(tmp_path, tiny=True, minutes=None, only="step/long_tail", worker=worker(code))
    assert saved(tmp_path)[1]["step/long_tail"]["figures"]["resumed_gap"] > 0.035


def test_it_goes_on_after_every_kind_of_failure(tmp_path):
    planted = worker(PLANTED.replace("SECONDS", "0.5"))
    with pytest.raises(CheckFailed, match="FAILED: hangs, dies, raises, nan, skips\\."):
        command.run(tmp_path, tiny=True, minutes=None, only=None, worker=planted)
    _, checks = saved(tmp_path)
    assert (checks["first"]["figures"], checks["last"]["passed"]) == ({"size": 1.5}, True)
    assert "did not end" in checks["hangs"]["note"] and "code 7" in checks["dies"]["note"]
    assert "ZeroDivisionError" in checks["raises"]["note"]


def test_devices_that_never_start_are_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_START_SECONDS", 0.1)
    with pytest.raises(CheckFailed, match="FAILED: start"):
        command.run(tmp_path, tiny=True, minutes=None, only=None, worker=worker("input()"))


def test_a_failure_exits_with_1(monkeypatch, capsys):
    monkeypatch.setattr(command, "run", mock.Mock(side_effect=CheckFailed("FAILED: this.")))
    assert main.main(["selfcheck"]) == 1 and "FAILED: this." in capsys.readouterr().err


def test_at_its_deadline_it_keeps_its_results_and_does_not_say_passed(tmp_path, monkeypatch):
    add, clock = command._Report.add, time.time

    def add_and_skip_ahead(report, result):
        add(report, result)
        assert saved(tmp_path)[1]["first"]["passed"]
        monkeypatch.setattr(command.time, "time", lambda: clock() + 600)

    monkeypatch.setattr(command._Report, "add", add_and_skip_ahead)
    planted = worker(PLANTED.replace("SECONDS", "1000"))
    command.run(tmp_path, tiny=True, minutes=None, only=None, worker=planted)
    report, checks = saved(tmp_path)
    assert [check["passed"] for check in checks.values()] == [True] + [None] * 6
    assert report["verdict"].startswith("Incomplete") and "--only=hangs,dies" in report["verdict"]


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--minutes=0", "more than 0"),
        ("--minutes=nan", "more than 0"),
        ("--only=atention", "Did you mean attention"),
        ("--config=configs/math.py", "takes only"),
    ],
)
def test_a_mistake_is_told(tmp_path, capsys, flag, said):
    assert main.main(["selfcheck", flag, f"--workdir={tmp_path}"]) == 2
    assert said in capsys.readouterr().err and not any(tmp_path.iterdir())

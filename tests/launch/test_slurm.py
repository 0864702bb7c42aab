import subprocess

import pytest

from tests.launch.sandbox import AWKWARD, TOKEN


def test_a_dry_run_submits_nothing_and_its_output_can_be_pasted(box):
    printed = box.run(
        "slurm.sh", "--gpus-per-node=h100:4", "--nodes=2", "--dry-run", "--", *AWKWARD
    )
    assert not box.calls()
    assert "--gpus-per-node=h100:4 --ntasks-per-node=4 --export=ALL --nodes=2" in printed
    subprocess.run(["sh", "-c", printed], cwd=box.checkout, env=box.env, check=True)
    assert box.arguments("0.1") == AWKWARD


@pytest.mark.parametrize(
    ("plan", "code", "starts", "requeued"),
    [
        (["exit 1"], 0, 2, False),
        (["exit 1", "exit 134"], 134, 2, False),
        (["exit 2"], 2, 1, False),
        (["exit 143"], 143, 1, True),
    ],
)
def test_exit_codes_choose_the_restart(box, plan, code, starts, requeued):
    box.plan(0, *plan)
    box.run("slurm.sh", "--restarts=1", "--", *AWKWARD, code=code)
    assert len(box.starts()) == starts
    assert box.arguments(f"0.{starts}") == AWKWARD
    assert box.environment("0.1")["HF_TOKEN"] == TOKEN
    assert bool(box.calls("scontrol requeue 7")) == requeued


def test_a_requeued_job_remembers_its_crashes(box):
    box.plan(0, "exit 1", "exit 143", "exit 1")
    box.run("slurm.sh", "--restarts=1", "--", "train", code=143)
    box.run("slurm.sh", "--restarts=1", "--", "train", code=1)  # The stand-in's job has one number.
    assert len(box.starts()) == 3
    assert not list(box.checkout.glob("*.crashes"))

import os
import signal

from tests.launch.sandbox import AWKWARD, wait_for


def test_processes_get_their_ids_and_the_same_arguments(box):
    output = box.run("local.sh", "--processes=3", "--devices=2", "--logs=my logs", "--", *AWKWARD)
    assert box.starts() == ["0.1", "1.1", "2.1"]
    for start in box.starts():
        variables = box.environment(start)
        assert box.arguments(start) == AWKWARD
        assert variables["JAX_COORDINATOR_ADDRESS"] == "127.0.0.1:12345"
        assert (variables["JAX_NUM_PROCESSES"], variables["JAX_NUM_CPU_DEVICES"]) == ("3", "2")
    assert "output 1 of 0" in output
    assert (box.checkout / "my logs/2.log").read_text() == "output 1 of 2\n"


def test_a_crash_stops_the_others_and_restarts_are_bounded(box):
    box.plan(0, "work")
    box.plan(1, "await 0.1/working; exit 1", "echo the cause; exit 7")
    assert "the cause" in box.run("local.sh", "--restarts=1", code=7)
    assert (box.fake / "runs/0.1/saved").exists()
    assert len(box.starts()) == 4


def test_a_mistake_is_not_restarted(box):
    box.plan(0, "await 1.1/ready; exit 1")
    box.plan(1, "trap '' TERM; touch $record/ready; /bin/sleep 0.1; exit 2")
    box.run("local.sh", code=2)
    assert len(box.starts()) == 2


def test_a_hangup_is_survived_and_sigterm_saves(box):
    box.plan(0, "work")
    box.plan(1, "work")
    launcher = box.start("local.sh")
    wait_for(box.fake / "runs/0.1/working")
    wait_for(box.fake / "runs/1.1/working")
    os.killpg(launcher.pid, signal.SIGHUP)
    launcher.terminate()
    box.finish(launcher, 143)
    assert len(list(box.fake.glob("runs/*/saved"))) == 2


def test_a_dry_run_starts_nothing(box):
    lines = box.run("local.sh", "--gpus", "--dry-run", "--", "--config=a b.py").splitlines()
    assert len(lines) == 2
    assert lines[1].endswith("JAX_LOCAL_DEVICE_IDS=1 python3 -m opd_jax.main '--config=a b.py'")
    assert not box.starts()

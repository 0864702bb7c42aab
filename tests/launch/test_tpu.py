import os
import signal
from pathlib import Path

import pytest

from tests.launch.sandbox import AWKWARD, BUCKET, TOKEN, wait_for

POD = ("--name=pod", "--zone=z")
RUN = ("tpu.sh", "run", *POD, "--accelerator=v6e-8")
FIRST, SECOND = "n0-w-0", "n0-w-1"


def set_state(box, state):
    (box.fake / "next").write_text(state)
    (box.fake / "next").replace(box.fake / "state")


def working(box, *options):
    """Starts a run that goes on until it is stopped or released."""
    box.plan(FIRST, "work")
    box.plan(SECOND, "work")
    launcher = box.start(*RUN, *options, "--", BUCKET)
    for host in (FIRST, SECOND):
        wait_for(box.fake / f"runs/{host}.1/working")
    return launcher


def test_every_host_of_every_slice_gets_the_checkout_arguments_and_variables(box):
    (box.checkout / "removed.py").touch()
    box.git("add", "my config.py", "removed.py")
    (box.checkout / "removed.py").unlink()
    (box.checkout / "my config.py").write_text("edited")
    box.env |= {"EXTRA": "a b\nc", "PRIVATE": "stays"}
    arguments = ["--config=my config.py:preset", BUCKET, *AWKWARD]

    output = box.run(*RUN, "--slices=2", "--spot", "--env=EXTRA", "--", *arguments)

    (create,) = box.calls(" create ")
    assert {"--spot", "--node-count=2", "--runtime-version=v2-alpha-tpuv6e"} <= {*create.split()}
    hosts = [FIRST, SECOND, "n1-w-0", "n1-w-1"]
    assert box.starts() == [f"{host}.1" for host in hosts]
    for host in hosts:
        home, variables = box.fake / "hosts" / host, box.environment(f"{host}.1")
        assert box.arguments(f"{host}.1") == arguments
        assert (variables["HF_TOKEN"], variables["EXTRA"]) == (TOKEN, "a b\nc")
        assert "PRIVATE" not in variables
        code = Path(variables["PWD"])
        assert (code / "my config.py").read_text() == "edited"
        assert not (code / "ignored.py").exists() and not (code / ".env").exists()
        files = [path for path in home.rglob("*") if path.is_file()]
        (holder,) = [path for path in files if b"not-a-real" in path.read_bytes()]
        assert holder.stat().st_mode & 0o077 == 0
        assert output.count(f"output 1 of {host}") == 1
    assert len(box.calls("--constraints constraints.txt --editable .[tpu]")) == 4
    assert "billed until you run: launch/tpu.sh delete --name=pod --zone=z" in output
    assert not list(Path(box.env["TMPDIR"]).iterdir())


def test_a_preempted_tpu_is_replaced_and_runs_the_code_that_was_launched(box):
    launcher = working(box, "--spot", "--restarts=0", "--delete")
    (box.checkout / "my config.py").write_text("edited since")
    box.plan(FIRST, "", "cat 'my config.py'")
    (box.fake / "no-quota").touch()
    (box.fake / "offline").touch()
    set_state(box, "SUSPENDED\tSERVICE")

    output = box.finish(launcher)

    assert "[0] first" in output
    assert box.starts() == [f"{FIRST}.1", f"{FIRST}.2", f"{SECOND}.1", f"{SECOND}.2"]
    assert len(box.calls(" create ")) == 3
    assert not (box.fake / "state").exists()


def test_extras_and_the_set_up_command_reach_every_host_again_after_a_preemption(box):
    box.env["EXTRA"] = "a b"
    command = (
        'echo "set up $HOSTNAME, $EXTRA, $(command -v python), $(<constraints.txt)" >>$FAKE/calls'
    )
    launcher = working(box, "--extras=wandb,alfworld", f"--setup={command}", "--env=EXTRA")
    set_state(box, "SUSPENDED\tSERVICE")
    box.finish(launcher)
    assert len(box.calls("--editable .[tpu,wandb,alfworld]")) == 4
    assert box.calls("set up n0") == 2 * [
        f"set up {host}, a b, {box.fake}/hosts/{host}/opd/venv/bin/python, first"
        for host in (FIRST, SECOND)
    ]


def test_a_run_does_not_start_after_a_failed_set_up(box):
    output = box.run(*RUN, "--restarts=1", "--setup=false; true", "--", BUCKET, code=1)
    assert output.count(f"the --setup command failed on {FIRST}") == 2
    assert not box.starts()


def test_a_preemption_does_not_forgive_earlier_crashes(box):
    box.plan(FIRST, "exit 1", "work", "exit 1")
    launcher = box.start(*RUN, "--restarts=1", "--", BUCKET)
    for line in launcher.stdout:
        if line.startswith(f"[1] output 2 of {SECOND}"):
            break
    wait_for(box.fake / f"runs/{FIRST}.2/working")
    set_state(box, "SUSPENDED\tSERVICE")
    box.finish(launcher, 1)
    assert len(box.starts()) == 6


def test_a_crash_stops_the_other_hosts_and_restarts_are_bounded(box):
    box.plan(FIRST, "work")
    box.plan(SECOND, f"await {FIRST}.1/working; exit 143", "exit 1", "kill -KILL 0")
    box.run(*RUN, "--restarts=1", "--", BUCKET, code=1)
    assert (box.fake / f"runs/{FIRST}.1/saved").exists()
    assert len(box.starts()) == 6  # SIGTERM used up no restart.


def test_a_mistake_is_not_restarted(box):
    box.plan(FIRST, "exit 1")
    box.plan(SECOND, "echo no such key >&2; exit 2")
    assert "[1] no such key" in box.run(*RUN, "--delete", "--", BUCKET, code=2)
    assert len(box.starts()) == 2
    assert not (box.fake / "state").exists()


def test_a_run_outlives_its_launcher_and_is_not_disturbed_by_later_ones(box):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As when the tests run under nohup.
    try:
        launcher = working(box)
    finally:
        signal.signal(signal.SIGHUP, previous)
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_bytes()
        except OSError:
            continue
        assert TOKEN.encode() not in command
    os.killpg(launcher.pid, signal.SIGHUP)
    box.finish(launcher, -signal.SIGHUP)

    assert "other arguments" in box.run(*RUN, "--", BUCKET, "--config.steps=1", code=2)
    assert "not 2 x v6e-8" in box.run(*RUN, "--slices=2", "--", BUCKET, code=2)
    assert "Stop it first" in box.run("tpu.sh", "setup", *POD, code=2)
    silent = box.fake / "hosts" / SECOND / "unreachable"
    silent.touch()
    assert "1 of 2 hosts" in box.run(*RUN, "--restarts=0", "--delete", "--", BUCKET, code=1)
    silent.unlink()

    again = box.start(*RUN, "--", BUCKET)
    assert any("already running" in line for line in again.stdout)
    (box.fake / "release").touch()
    box.finish(again)
    assert len(box.starts()) == 2
    assert not list(box.fake.glob("runs/*/saved"))


def test_a_run_survives_a_hang_up_that_comes_before_it_has_its_own_session(box):
    slow = box.fake / "bin" / "setsid"
    slow.write_text(
        "#!/usr/bin/env bash\n"
        '[[ $1 == --fork ]] || exec /usr/bin/setsid "$@"\n'
        '{ /bin/sleep 0.3 && exec /usr/bin/setsid "${@:2}"; } &\n'
    )
    slow.chmod(0o755)
    box.run(*RUN, "--restarts=0", "--", BUCKET)
    assert box.starts() == [f"{FIRST}.1", f"{SECOND}.1"]


def test_stop_saves_and_is_not_undone(box):
    launcher = working(box, "--delete")
    box.run("tpu.sh", "stop", *POD)
    assert len(list(box.fake.glob("runs/*/saved"))) == 2
    assert "(stopped)" in box.finish(launcher, 143)
    assert (box.fake / "state").exists()


def test_a_tpu_that_the_user_deletes_is_not_requested_again(box):
    launcher = working(box)
    set_state(box, "SUSPENDING\tUSER")
    assert "(deleted)" in box.finish(launcher, 143)
    assert len(box.calls(" create ")) == 1


def test_the_steps_one_at_a_time(box):
    box.run("tpu.sh", "create", *POD, "--accelerator=v5e-16", "--create-flag=--reserved")
    assert box.calls("--reserved --accelerator-type=v5litepod-16")
    (box.fake / "broken-install").touch()
    assert "no solution found" in box.run("tpu.sh", "setup", *POD, code=1)
    assert "never started" in box.run("tpu.sh", "follow", *POD, code=1)
    box.run("tpu.sh", "delete", *POD)
    assert not (box.fake / "state").exists()


def test_a_failed_request_says_why(box):
    box.env["FAKE_GRANT"] = "FAILED"
    assert "no capacity" in box.run(*RUN, "--", BUCKET, code=2)
    assert len(box.calls(" create ")) == 1


def test_a_dry_run_prints_every_step_and_calls_nothing(box):
    output = box.run(*RUN, "--dry-run", "--delete", "--", BUCKET)
    verbs = [line.split()[4] for line in output.splitlines() if line.startswith("gcloud ")]
    assert verbs == ["create", "ssh", "scp", "ssh", "ssh", "ssh", "delete"]
    assert not box.calls()


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["--", "--workdir=runs/a"], "--workdir=gs://"),
        (["--", BUCKET, "--config", "ignored.py"], "that git does not ignore"),
        (["--", BUCKET, f"--config.x={TOKEN}"], "the value of HF_TOKEN"),
        (["--", BUCKET, "hf_" + "a" * 34], "export HF_TOKEN"),
        (["--env=OTHER=not-a-real"], "only a name"),
        ([BUCKET], "after a lone --"),
        (["--extras=wandb,alfword"], "no extra alfword"),
        (["--extras=a;b"], "commas between"),
        (["--slices=two"], "whole number"),
        (["--accelerator=h100"], "--runtime"),
    ],
)
def test_mistakes_are_caught_before_anything_is_billed(box, arguments, fix):
    assert fix in box.run(*RUN, *arguments, code=2)
    assert not box.calls()

"""The workers of a script that has no main guard and never closes its pool."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

SCRIPT = """
import ctypes, os, sys
from opd_jax.grading import Attempt, GraderPool

print("script ran", file=sys.stderr)

def grader(attempt):
    print(os.getpid(), flush=True)
    ctypes.PyDLL(None).sleep(120)

GraderPool(grader, seconds=120, workers=1).submit([Attempt("", "", "")])
try:
    sys.stdin.read()
except KeyboardInterrupt:
    pass
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a hung worker outlives a SIGKILL")
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL])
def test_workers_end_silently_with_the_script(tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    # A file in the working folder must not shadow a module that the worker needs.
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/random.py").write_text("raise SystemExit('shadowed')")
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        cwd=tmp_path / "configs",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        worker = psutil.Process(int(script.stdout.readline()))
        if ending:
            os.killpg(script.pid, ending)  # As a terminal does.
        _, errors = script.communicate(timeout=60)
    assert errors == "script ran\n"
    deadline = time.monotonic() + 30
    while is_alive(worker) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_alive(worker)

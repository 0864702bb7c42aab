"""SIGTERM on one host, and what the command line makes of each ending."""

import signal
import subprocess
import sys
import threading
import time

import pytest

from opd_jax import errors, hosts
from tests.exits import exit_code


@pytest.fixture(autouse=True)
def _own_handler():
    def handler(*_):
        pytest.fail("SIGTERM reached the caller's handler")

    previous = signal.signal(signal.SIGTERM, handler)
    yield
    assert signal.signal(signal.SIGTERM, previous) is handler


def test_with_nothing_to_save_it_stops_at_once_and_no_except_hides_that():
    with pytest.raises(errors.Stopped), hosts.together():
        try:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(5)
        except Exception as error:
            raise errors.UserError("The hub did not answer.") from error


def test_a_step_that_ends_in_time_is_saved_however_long_that_takes():
    def save():
        return hosts.wait_for(hosts.in_background(lambda: time.sleep(0.4) or 7))

    with (
        pytest.raises(errors.Stopped, match="after step 7"),
        hosts.together(),
        hosts.saving_on_sigterm(save, grace_seconds=0.1),
    ):
        hosts.stop_if_asked()
        signal.raise_signal(signal.SIGTERM)
        hosts.stop_if_asked()
        pytest.fail("it went on")


def test_a_step_that_outlasts_the_grace_time_is_left():
    step = threading.Event()
    with (
        pytest.raises(errors.Stopped, match=r"grace_seconds = 0\.2"),
        hosts.together(),
        hosts.saving_on_sigterm(lambda: pytest.fail("it saved"), grace_seconds=0.2),
    ):
        signal.raise_signal(signal.SIGTERM)
        hosts.interruptible(step.wait, 60)
    step.set()


def test_the_command_exits_with_143_although_xla_is_still_busy():
    code = """
import os, signal, threading, jax
from opd_jax import errors, hosts

def command():
    with hosts.together(), hosts.saving_on_sigterm(lambda: 0, 0.2):
        spin = lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jax.numpy.cos, x)
        for_ever = jax.jit(spin).lower(x := jax.numpy.ones(9999)).compile()
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        try:
            hosts.interruptible(lambda: for_ever(x).block_until_ready())
        finally:
            x.delete()

try:
    command()
except errors.Stopped as error:
    raise SystemExit(errors.report_failure(error, ""))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert (process.returncode, b"Traceback" in process.stderr) == (143, False)
    assert b"resumes from the last checkpoint" in process.stderr


@pytest.mark.parametrize(("kind", "code"), [(errors.UserError, 2), (RuntimeError, 1)])
def test_an_error_that_quotes_a_token_is_printed_without_it(kind, code, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789\n")
    monkeypatch.setattr(errors, "exit_blockers", [])

    def command():
        raise kind("Illegal header value 'Bearer hf_" + "0123456789'")

    assert exit_code(command) == code
    said = capsys.readouterr().err
    assert "Bearer <HF_TOKEN>" in said and "hf_0123456789" not in said

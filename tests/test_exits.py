"""What leaves the process: text for the terminal, an exit code, and JAX's share of a GPU."""

import logging
import os

import pytest
from jaxlib import xla_client

from opd_jax import errors, main
from opd_jax.planning import gpus
from opd_jax.tracking import console
from tests.exits import exit_code

RAW = "é\x1b]0;title\x07\x9b2J\r\u202e\tone\ntwo"
SHOWN = "é\\x1b]0;title\\x07\\x9b2J\\r\\u202e\tone\ntwo"


@pytest.mark.parametrize("kind", [errors.UserError, errors.Outage, RuntimeError])
def test_an_errors_escape_sequences_are_shown_as_text(kind, capsys):
    def command():
        raise kind(RAW)

    exit_code(command)
    assert capsys.readouterr().err.endswith(f"{SHOWN}\n")


def test_so_are_those_of_a_warning_and_of_an_error_that_python_prints(capsys):
    with console.messages():
        logging.getLogger("opd_jax.data").warning("%s", RAW)
    assert capsys.readouterr().err == f"warning: {SHOWN}\n"
    assert str(errors.UserError(RAW)) == SHOWN


@pytest.mark.parametrize("cause", [TimeoutError(), ConnectionResetError()])
def test_a_server_that_does_not_answer_is_no_mistake(cause):
    def command():
        raise errors.UserError("Cannot use the bucket.") from cause

    assert exit_code(command) == 1


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        ({}, 0.92),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.6"}, 0.6),
    ],
)
def test_jax_and_plan_get_the_users_share_of_a_gpu_under_either_name(monkeypatch, variables, share):
    monkeypatch.setattr(os, "environ", dict(variables))
    main.main(["compare"])
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == share
    assert gpus.usable_bytes(gpus.Card("", 9, 1)) == share

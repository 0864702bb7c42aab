"""A worker imports the user's module, and must not run the commands in it."""

import importlib
import os

import pytest

from opd_jax import UserError
from opd_jax.grading import Attempt, GraderPool

# Were it let through, the missing model would end the command before it started workers.
MODULE = """
import os
import opd_jax

def grader(attempt):
    return True

if os.getpid() != {parent}:
    missing = dict.fromkeys(["student.model", "teacher.model"], "/missing")
    opd_jax.train(opd_jax.load_config(overrides=missing), {workdir!r})
"""


def test_a_module_that_trains_when_imported_is_refused_in_a_worker(tmp_path, monkeypatch):
    text = MODULE.format(parent=os.getpid(), workdir=str(tmp_path / "run"))
    (tmp_path / "unguarded.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    grader = importlib.import_module("unguarded").grader
    with (
        GraderPool(grader, workers=1) as pool,
        pytest.raises(UserError, match=r"module unguarded runs a command.*__main__"),
    ):
        pool.submit([Attempt("", "", "")]).result()

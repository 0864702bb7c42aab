import dataclasses
import sys

import jax
import numpy as np
import pytest

from opd_jax import compiling, sharding
from opd_jax.config import schema
from opd_jax.ops.backends import Backend
from opd_jax.training import loop

FACTOR = 2
traces = []


@dataclasses.dataclass(frozen=True)
class Spec:
    backend: Backend


def scale(spec, x):
    traces.append(spec)
    return FACTOR * x


def command():
    mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
    spec = Spec(Backend.of(mesh, schema.Precision(), "auto"))
    with compiling.keeping_programs():
        return compiling.Program(scale, spec, mesh, (np.float32(1),)).run()


def test_runs_share_programs_under_a_patch_of_the_host(monkeypatch):
    command()
    traces.clear()
    monkeypatch.setattr(loop, "Trainer", None)
    assert command() == 2 and not traces


def test_a_patch_of_traced_code_neither_reads_nor_leaves_a_program(monkeypatch):
    assert command() == 2
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "FACTOR", 3)
        assert command() == 3
    assert command() == 2


@pytest.mark.own_programs
def test_a_marked_test_traces_in_every_run():
    traces.clear()
    assert command() == command() and len(traces) == 2

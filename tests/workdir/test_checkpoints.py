"""Checkpoints on a disk that fails."""

import contextlib
import errno
import os
import resource

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from gcsfs.retry import HttpError

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.setup.devices import session
from opd_jax.workdir.checkpoints import Checkpoints
from tests.exits import exit_code

SHAPES = {"w": jax.ShapeDtypeStruct((2**19,), np.float32, sharding=jax.numpy.zeros(1).sharding)}


def state(step):
    return {"w": jax.device_put(np.random.default_rng(step).random(2**19, np.float32))}


def saved(workdir, *steps, keep=2):
    checkpoints = Checkpoints(workdir, schema.Checkpoint(keep=keep))
    for step in steps:
        checkpoints.save(step, state(step))
    checkpoints.wait()
    return checkpoints


def assert_latest(workdir, expected):
    step, restored = saved(workdir).restore_latest(SHAPES)
    assert step == expected
    np.testing.assert_array_equal(restored["w"], state(expected)["w"])


@contextlib.contextmanager
def no_file_over(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_not_taken_for_a_lack_of_memory(tmp_path):
    with pytest.raises(UserError, match=r"^The disk is full"), session(tmp_path):
        raise ValueError(f"RESOURCE_EXHAUSTED: Error writing w/0: {os.strerror(errno.ENOSPC)}")


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(tmp_path, caplog):
    saved(tmp_path, 1, keep=1)
    with pytest.raises(UserError, match="The disk is full"), session(tmp_path), no_file_over(2**20):
        saved(tmp_path, 2, keep=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]
    assert not any(record.exc_info for record in caplog.records)
    assert_latest(tmp_path, 1)


@pytest.mark.parametrize("damage", ["cut", "flipped", "missing"])
def test_damaged_data_is_noticed(tmp_path, damage, caplog):
    saved(tmp_path, 1, 2)
    largest = max((tmp_path / "checkpoints/2").rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content[:1000] if damage == "cut" else content)
    if damage == "missing":
        largest.unlink()
    assert_latest(tmp_path, 1)
    assert "checkpoints/2" in caplog.text


def test_what_a_kill_leaves_is_cleared(tmp_path):
    saved(tmp_path, 1, 2, 3)
    for name in ("4.orbax-checkpoint-tmp", "1.removed", "mine"):
        (tmp_path / "checkpoints" / name).mkdir()
    assert_latest(tmp_path, 3)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "3", "mine"]


def test_the_layout_is_that_of_orbaxs_manager(tmp_path):
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        manager.save(1, args=ocp.args.PyTreeSave(state(1)))
    assert_latest(tmp_path, 1)
    saved(tmp_path, 2)
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        restored = manager.restore(manager.latest_step(), args=ocp.args.PyTreeRestore(state(1)))
    np.testing.assert_array_equal(restored["w"], state(2)["w"])


def test_a_checkpoint_that_is_out_of_reach_is_not_given_up(tmp_path, monkeypatch):
    checkpoints = saved(tmp_path, 1, 2)

    def refuse(*_, **__):
        raise ValueError("UNAUTHENTICATED: Error opening manifest.ocdbt")

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", refuse)
    with pytest.raises(ValueError, match=r"^UNAUTHENTICATED"):
        checkpoints.restore_latest(SHAPES)


@pytest.mark.parametrize(("status", "code"), [(503, 1), (429, 1), (404, 2)])
def test_an_outage_does_not_exit_as_a_mistake_which_would_end_the_restarts(status, code):
    def command():
        raise UserError("Cannot use the bucket.") from HttpError({"code": status})

    assert exit_code(command) == code

"""gs:// paths, through the real clients and a stand-in server."""

import json
import time

import fsspec.config
import jax
import numpy as np
import pytest
from etils.epath import backend, gpath

import opd_jax
from opd_jax import hosts, storage
from opd_jax.commands.export import export_checkpoint
from opd_jax.workdir import lock
from opd_jax.workdir import paths as workdirs
from tests import fake_bucket, tiny
from tests.hosts import clusters
from tests.training.test_resume import RUN, contents
from tests.workdir import test_checkpoints


@pytest.fixture
def bucket(monkeypatch):
    server = fake_bucket.Bucket()
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    # A new address makes fsspec build a new client.
    monkeypatch.setitem(fsspec.config.conf, "gcs", {"endpoint_url": server.url})
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.1)
    caches = gpath._is_tf_installed, backend.fsspec_backend._get_filesystem
    for cache in caches:
        cache.cache_clear()
    yield server
    for cache in caches:
        cache.cache_clear()
    server.shutdown()


def test_a_live_lease_is_refused_and_a_dead_one_is_taken(bucket):
    workdir = workdirs.locate("gs://bucket/run", "")
    bucket.put("run/.lock", b"a run that was killed")
    with lock.held(workdir):  # noqa: SIM117
        with pytest.raises(opd_jax.UserError, match="still working"), lock.held(workdir):
            pass
    assert not bucket.objects


def test_a_run_that_has_lost_its_lease_stops(bucket):
    workdir = workdirs.locate("gs://bucket/run", "")
    with (
        pytest.raises(opd_jax.UserError, match="taken over"),
        hosts.together(),
        lock.held(workdir),
    ):
        for _ in range(500):
            bucket.put("run/.lock", b"another run")
            time.sleep(0.02)
    assert bucket.objects["run/.lock"][0] == b"another run"


def test_a_missing_bucket_is_named(bucket, pair):
    with pytest.raises(opd_jax.UserError, match=r"Cannot use gs://missing/run.*bucket exists"):
        opd_jax.train(pair.config(), "gs://missing/run")


def test_a_model_loads_from_a_bucket_as_from_a_disk(bucket, tmp_path):
    model = tiny.make_model().bfloat16()
    local = tiny.save_model(tmp_path, model, max_shard_size="30KB")
    remote = bucket.upload(local, "model")
    jax.tree.map(np.testing.assert_array_equal, *map(tiny.load_decoder, (local, remote)))
    assert len({tiny.source.open_model(str(name)).revision() for name in (local, remote)}) == 1

    name = next(name for name in bucket.objects if name.endswith(".safetensors"))
    bucket.put(name, bucket.objects[name][0][:-1])
    with pytest.raises(opd_jax.UserError, match=f"{name} is damaged or incomplete"):
        tiny.load_decoder(remote)


def test_a_bucket_path_is_not_mangled(bucket):
    path = workdirs.locate("gs://bucket/run/", "") / "metrics.jsonl"
    for step in (1, 2):
        storage.append(path, storage.json_lines([{"step": step}]))
    assert bucket.objects["run/metrics.jsonl"][0] == b'{"step": 1}\n{"step": 2}\n'


def test_a_checkpoint_in_a_bucket_counts_once_it_is_complete(bucket):
    workdir = workdirs.locate("gs://bucket/run", "")
    test_checkpoints.saved(workdir, 1, 2, 3)
    del bucket.objects["run/checkpoints/3/commit_success.txt"]
    test_checkpoints.assert_latest(workdir, 2)
    assert {name.split("/")[2] for name in bucket.objects} == {"2"}


@pytest.mark.slow
def test_two_hosts_train_and_resume_with_everything_in_a_bucket(
    bucket, pair, tmp_path, monkeypatch
):
    benchmark = tiny.write_jsonl(tmp_path / "b.jsonl", [{"prompt": "why", "answer": 1}] * 3)
    run = RUN | {"eval.sources": benchmark, "checkpoint.best": "eval/kl", "log.tensorboard": True}
    models = {f"{r}.model": bucket.upload(getattr(pair, r), r) for r in ("student", "teacher")}
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "gs://bucket/compiled")
    monkeypatch.delenv("EPATH_USE_TF", raising=False)

    def command(name, changes, hosts=2):
        arguments = ["-c", clusters.MAIN, name, *pair.flags(changes), "--workdir=gs://bucket/run"]
        with clusters.started(arguments, hosts, devices=1) as group:
            for host in group:
                host.ends_with(0)

    command("eval", run | models)
    command("train", run | models | {"steps": 2})
    bucket.put("run/checkpoints/3/default/_METADATA", b"a save that a kill cut short")
    command("train", run | models)

    copy = bucket.download("run", tmp_path / "copy")
    (earlier,) = copy.glob("eval/student-*")
    assert "metrics" in json.loads((earlier / "evaluation.json").read_text())
    rows = tiny.read_jsonl(copy / "metrics.jsonl")
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4, 5]
    assert [row["step"] for row in rows if "eval/b/pass@1" in row] == [0, 2, 4, 5]
    uploaded = contents(copy, "export*/*")
    for name in ("export", "export_best"):
        storage.remove(copy / name)
    export_checkpoint(copy)
    assert contents(copy, "export*/*") == uploaded
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["4", "5"]
    assert len(list(copy.glob("events.out.tfevents.*"))) == 2
    assert (copy / "export_best/model.safetensors").exists()

    command("export", {}, hosts=1)
    assert any(name.startswith("compiled/jit_") for name in bucket.objects)

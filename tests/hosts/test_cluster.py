"""Which environments make a process join others."""

import os
import socket

import jax
import pytest
from jax._src import cloud_tpu_init
from jax._src.clusters import cloud_tpu_cluster

from opd_jax.errors import UserError
from opd_jax.hosts import cluster

EXPLICIT = {"JAX_COORDINATOR_ADDRESS": "a:1", "JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": "1"}
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_NUM_TASKS": "4"}
MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it asked a server"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it asked a server"))


def method(monkeypatch, environment):
    monkeypatch.setattr(os, "environ", environment)
    return (cluster.detect() or {}).get("cluster_detection_method")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        (EXPLICIT | SRUN, "deactivate"),
        (SRUN | {"JAX_NUM_PROCESSES": "1"}, None),
        (SRUN, "slurm"),
        (SBATCH, None),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "1.0;tcp://a:1"}, "ompi"),
        (MPI | {"JAX_COORDINATOR_ADDRESS": "a:1"}, "deactivate"),
        ({"KUBERNETES_SERVICE_HOST": "a", "TPU_WORKER_HOSTNAMES": "a,b"}, None),
    ],
)
def test_without_tpu_chips(monkeypatch, environment, expected):
    assert method(monkeypatch, environment) == expected


@pytest.mark.parametrize(
    ("environment", "workers", "expected"),
    [
        ({}, "a,b", "gcetpu"),
        ({}, "a", None),
        ({"MEGASCALE_NUM_SLICES": "2"}, "a", "gcetpu"),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, "a,b", None),
        ({"TPU_SKIP_MDS_QUERY": "1"}, "a,b", None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "", "gketpu"),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, "a,b", None),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "", "gketpu"),
    ],
)
def test_with_tpu_chips(monkeypatch, environment, workers, expected):
    metadata = {"agent-worker-number": "0", "worker-network-endpoints": workers, "tpu-env": ""}
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (metadata[key], 200))
    for module in (cloud_tpu_init, cloud_tpu_cluster):
        monkeypatch.setattr(module, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(type(jax.config), "jax_platforms", "tpu,cpu")
    assert method(monkeypatch, environment) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"JAX_NUM_PROCESSES": "2"}, "without JAX_COORDINATOR_ADDRESS and JAX_PROCESS_ID"),
        (EXPLICIT | {"JAX_PROCESS_ID": "2"}, "Number the processes from 0"),
        (EXPLICIT | {"JAX_PROCESS_ID": "one"}, "JAX_PROCESS_ID must be a whole number"),
        (EXPLICIT | {"JAX_COORDINATOR_ADDRESS": "a"}, "a free port"),
        (MPI, "-x JAX_COORDINATOR_ADDRESS"),
    ],
)
def test_a_mistake_is_named(monkeypatch, environment, message):
    with pytest.raises(UserError, match=message):
        method(monkeypatch, environment)


def test_open_mpi_5_needs_no_mpi4py_where_jax_would_ask_for_it(monkeypatch):
    monkeypatch.setattr(cluster.clusters.OmpiCluster, "is_env_present", lambda: True)  # jax 0.12.1
    variables = {"JAX_COORDINATOR_ADDRESS": "a:1", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
    monkeypatch.setattr(os, "environ", MPI | variables)
    assert cluster.detect() == {
        "coordinator_address": "a:1",
        "num_processes": 2,
        "process_id": 1,
        "local_device_ids": [1],
        "cluster_detection_method": "deactivate",
    }


def test_joining_after_jax_has_started_is_refused(monkeypatch):
    jax.devices()
    monkeypatch.setattr(os, "environ", EXPLICIT)
    with pytest.raises(UserError, match="at the start of your script"):
        cluster.join()

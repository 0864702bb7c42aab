"""Starts several processes on loopback, which make a real multi-host job."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 600
# transformers would spend seconds on importing PyTorch.
MAIN = """
import sys
sys.modules["torch"] = None
import transformers
del sys.modules["torch"]
from opd_jax.main import main
sys.exit(main())
"""


class Host(subprocess.Popen):
    def __init__(self, arguments, environment):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [sys.executable, *map(str, arguments)]
        super().__init__(command, cwd=ROOT, env=environment, stdout=self._log, stderr=self._log)

    @property
    def said(self):
        self._log.seek(0)
        return self._log.read()

    def ends_with(self, code):
        assert self.wait(PATIENCE) == code, self.said


@contextlib.contextmanager
def started(arguments, hosts=2, devices=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{port}",
        "JAX_NUM_PROCESSES": str(hosts),
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    group = [Host(arguments, environment | {"JAX_PROCESS_ID": str(i)}) for i in range(hosts)]
    try:
        yield group
    except AssertionError:
        for number, host in enumerate(group):  # The one that failed first may be another.
            print(f"Host {number} ({host.poll()}):\n{host.said[-3000:]}")
        raise
    finally:
        for host in group:
            host.kill()
            host.wait()

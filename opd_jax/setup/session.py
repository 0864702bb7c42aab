"""What a command that uses the devices runs inside: the hosts, the log and the compile cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from opd_jax import child_process, hosts, storage
from opd_jax.planning import memory
from opd_jax.tracking import console
from opd_jax.training import compiling


@contextlib.contextmanager
def session(workdir: Path) -> Iterator[None]:
    child_process.refuse_command_on_import()
    with (
        hosts.together(),
        console.messages(),
        memory.explaining_exhaustion(),
        # Innermost, since TensorStore calls a full disk RESOURCE_EXHAUSTED too.
        storage.explaining_full_disk(workdir),
    ):
        compiling.use_persistent_cache()
        yield

"""What a command that uses the devices runs inside: the hosts, the log and the compile cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from opd_jax import hosts, storage
from opd_jax.planning import memory
from opd_jax.tasks import child_process
from opd_jax.training import compiling, console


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

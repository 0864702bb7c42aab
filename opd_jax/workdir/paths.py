"""Where a run writes, and the lock that keeps a second run out."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from opd_jax import hosts, keeping, storage
from opd_jax.config import files
from opd_jax.errors import UserError
from opd_jax.storage import write_whole as write_whole
from opd_jax.workdir import lease

ELSEWHERE = "Pass another --workdir to start a new run."
# How long a network file system may take to show a new file to another host.
SHARING_SECONDS = 15.0


def locate(workdir: str | Path | None, origin: str) -> Path:
    if workdir is None:
        path, preset = files.split(origin or "run")
        return Path("runs") / "-".join(filter(None, (Path(path).stem, preset.replace(",", "-"))))
    bucket = str(workdir).removeprefix("gs://")
    if not bucket or "://" in bucket or bucket.startswith("gs:/"):
        raise UserError(
            f"The workdir {str(workdir)!r} is not a local path, nor one in a bucket. "
            "Give a local folder, or gs://BUCKET/FOLDER as a string."
        )
    return storage.locate(workdir)


def has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and storage.size(path) > 0


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[None]:
    """Host 0 holds the lock for all hosts. A crash never leaves one that blocks a restart."""
    with contextlib.ExitStack() as stack:
        try:
            if not hosts.index():
                lock = lease.held if storage.is_remote(workdir) else _file_lock
                stack.enter_context(lock(workdir / keeping.LOCK))
        except (filelock.Timeout, lease.Taken):
            raise UserError(
                f"A run is still working in {workdir}. Stop it first. {ELSEWHERE}"
            ) from None
        _require_shared(workdir)
        yield


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """The system releases it when its process dies."""
    lock = filelock.FileLock(path, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot use {path.parent} as a workdir: {error.strerror}. "
            "Give a folder that you can write to."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _require_shared(workdir: Path) -> None:
    """Each host writes its shards of a checkpoint, which would be lost on a disk of its own."""
    if hosts.count() == 1:
        return

    def leave_mark() -> str:
        for earlier in workdir.glob(".shared-*"):
            storage.remove(earlier)
        # A new name, of which no host can remember that it is missing.
        name = f".shared-{uuid.uuid4().hex}"
        storage.write_whole(workdir / name, "")
        return name

    mark, deadline = workdir / hosts.from_first(leave_mark), time.monotonic() + SHARING_SECONDS
    with storage.explaining_access(workdir):
        while not (is_seen := mark.exists()) and time.monotonic() < deadline:
            time.sleep(0.2)
    blind = [str(host) for host, sees in enumerate(hosts.all_gather(is_seen)) if not sees]
    storage.remove(mark)
    if blind:
        raise UserError(
            f"The hosts do not share the workdir {workdir}: host {', '.join(blind)} cannot see "
            "what host 0 writes there. Use gs://BUCKET/FOLDER, or a file system that all mount."
        )

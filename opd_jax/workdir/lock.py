"""This keeps a second run out of a workdir, and makes sure that all hosts see the same one."""

import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from opd_jax import hosts, keeping, storage
from opd_jax.errors import UserError
from opd_jax.workdir.paths import ELSEWHERE

_log = logging.getLogger(__name__)

# How long a network file system may take to show a new file to another host.
SHARING_SECONDS = 15.0
RENEWAL_SECONDS = 5.0
# A lease that stays the same for so many renewals is a dead run's.
_MISSED_RENEWALS = 4


@contextlib.contextmanager
def held(workdir: Path) -> Iterator[None]:
    """Host 0 holds the lock for all hosts. A crash never leaves one that blocks a restart."""
    lock = _file_lock if storage.on_disk(workdir) else _lease
    with contextlib.nullcontext() if hosts.index() else lock(workdir / keeping.LOCK):
        _require_shared(workdir)
        yield


def wait_until_visible(path: Path) -> bool:
    """Returns whether a file that host 0 wrote shows, which a network file system may delay."""
    deadline = time.monotonic() + SHARING_SECONDS
    while not (is_seen := path.exists()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return is_seen


def _taken(workdir: Path) -> UserError:
    return UserError(f"A run is still working in {workdir}. Stop it first. {ELSEWHERE}")


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """Takes a lock that the system releases when its process dies."""
    lock = filelock.FileLock(path, timeout=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise _taken(path.parent) from None
    except OSError as error:
        raise UserError(
            f"Cannot use {path.parent} as a workdir: {error.strerror}. "
            "Give a folder that you can write to."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[None]:
    """Keeps rewriting a file, where the system has no locks. No clocks are compared."""
    owner, released = uuid.uuid4().hex, threading.Event()
    with storage.explaining_access(path.parent):
        is_ours = _is_free(path) and _claim(path, owner)
    if not is_ours:
        raise _taken(path.parent)

    def renew() -> None:
        for number in itertools.count(1):
            if released.wait(RENEWAL_SECONDS):
                return
            # After an outage the next renewal may work, and will see whether the lease is lost.
            with contextlib.suppress(Exception):
                if (text := _read(path)) and not text.startswith(owner):
                    reason = f"Another run has taken over {path.parent}, so this one stops."
                    return hosts.end(UserError(f"{reason} Give each run its own --workdir."))
                storage.write_whole(path, f"{owner} {number}")

    renewing = hosts.in_background(renew)
    try:
        yield
    finally:
        released.set()
        renewing.result()
        with contextlib.suppress(Exception):  # It expires anyway.
            if _read(path).startswith(owner):
                storage.remove(path)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""


def _is_free(path: Path) -> bool:
    if not (first := _read(path)):
        return True
    _log.info("Waiting %.0f s to see if the last run is alive.", _MISSED_RENEWALS * RENEWAL_SECONDS)
    for _ in range(_MISSED_RENEWALS):
        time.sleep(RENEWAL_SECONDS)
        if (now := _read(path)) != first:
            return not now
    return True


def _claim(path: Path, owner: str) -> bool:
    """Of two runs that claim it at once, the later write stays, and the other run sees that."""
    storage.write_whole(path, f"{owner} 0")
    time.sleep(RENEWAL_SECONDS / 2)
    return _read(path).startswith(owner)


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

    mark = workdir / hosts.from_first(leave_mark)
    with storage.explaining_access(workdir):
        is_seen = wait_until_visible(mark)
    blind = [str(host) for host, sees in enumerate(hosts.all_gather(is_seen)) if not sees]
    storage.remove(mark)
    if blind:
        raise UserError(
            f"The hosts do not share the workdir {workdir}: host {', '.join(blind)} cannot see "
            "what host 0 writes there. Use gs://BUCKET/FOLDER, or a file system that all mount."
        )

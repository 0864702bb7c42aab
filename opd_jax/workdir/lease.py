"""A lock in a bucket: a file that its owner keeps rewriting. No clocks are compared."""

import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from opd_jax import hosts, storage
from opd_jax.errors import UserError

_log = logging.getLogger(__name__)

RENEWAL_SECONDS = 5.0
# A lease that stays the same for so many renewals is a dead run's.
_MISSED_RENEWALS = 4


class Taken(Exception):
    """A live run holds the lease."""


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    owner, released = uuid.uuid4().hex, threading.Event()
    with storage.explaining_access(path.parent):
        is_ours = _is_free(path) and _claim(path, owner)
    if not is_ours:
        raise Taken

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

"""This process's place in the running job, and whether that job can go on."""

import collections
import contextlib
import contextvars
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from opd_jax.errors import Outage, Stopped, UserError, first_line, is_outage, redacted

_KINDS = {kind.__name__: kind for kind in (UserError, Outage, Stopped, KeyboardInterrupt)}


class Ended(BaseException):
    """Unwinds a job whose `ending` is set. No `except Exception` mistakes it for its own fault."""


@dataclasses.dataclass
class Job:
    index: int = 0
    count: int = 1
    # The coordinator's key-value store, and this job's folder in it.
    store: Any = None
    folder: str = ""
    # How many exchanges each channel has had.
    rounds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # What the job will raise, once that is decided.
    ending: BaseException | None = None
    # While `save` is set, SIGTERM only sets `deadline`, on the monotonic clock.
    save: Callable[[], int] | None = None
    grace_seconds: float = 0.0
    deadline: float | None = None

    def check(self) -> None:
        if self.ending:
            raise Ended

    def end(self, reason: BaseException) -> None:
        """Any thread may call it. The first reason counts, and the other hosts are told."""
        if self.ending:
            return
        self.ending = reason
        if self.store:
            kind = next((name for name, kind in _KINDS.items() if isinstance(reason, kind)), "")
            kind = Outage.__name__ if kind and is_outage(reason) else kind
            text = str(reason) if kind else f"{type(reason).__name__}: {first_line(reason)}"
            # Another host may have been first, or the coordinator may be gone.
            with contextlib.suppress(RuntimeError):
                news = json.dumps([self.index, kind, redacted(text)])
                self.store.key_value_set(f"{self.folder}/ending", news)

    def hear_of_ending(self) -> None:
        if self.store and not self.ending:
            with contextlib.suppress(RuntimeError):  # There is no news.
                host, kind, text = json.loads(self.store.key_value_try_get(f"{self.folder}/ending"))
                self.ending = self.ending or _KINDS.get(kind, RuntimeError)(f"Host {host}: {text}")


# Threads can each run a job of one host. A job of several is the whole process's.
_of_thread: contextvars.ContextVar[Job] = contextvars.ContextVar("job")
_of_process: list[Job] = []


@contextlib.contextmanager
def running(job: Job) -> Iterator[None]:
    token = _of_thread.set(job)
    if job.count > 1:
        _of_process.append(job)
    try:
        yield
    finally:
        job.ending = job.ending or Ended()  # Releases threads that still wait for other hosts.
        _of_process[:] = [other for other in _of_process if other is not job]
        _of_thread.reset(token)


def current() -> Job:
    return _of_thread.get(None) or next(iter(_of_process), None) or Job()


def end(reason: BaseException) -> None:
    """Makes every host raise `reason`, or an error that quotes it. For background threads."""
    current().end(reason)


def is_failing() -> bool:
    """While a job unwinds: whether the cause is anything but SIGTERM."""
    cause = current().ending or sys.exception()
    return cause is not None and not isinstance(cause, Stopped)


def index() -> int:
    """This host's number. Host 0 runs the coordinator, and writes the logs and the export."""
    return current().index


def count() -> int:
    return current().count

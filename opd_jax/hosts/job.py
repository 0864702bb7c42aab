"""This holds the process's place in the running job, and the waits that end when the job does.

A thread inside XLA runs no signal handler, and stays there for ever if another host has left. So
such calls get a thread of their own, and the caller watches both it and the job.
"""

import collections
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from opd_jax import errors
from opd_jax.errors import Outage, Stopped, UserError, first_line, is_outage, redacted

Value = TypeVar("Value")

_POLL_SECONDS = 0.1
_unfinished: set[Future[Any]] = set()
errors.exit_blockers.append(lambda: bool(_unfinished))
_KINDS = {kind.__name__: kind for kind in (UserError, Outage, Stopped, KeyboardInterrupt)}


class Ended(BaseException):
    """This unwinds a job whose `ending` is set. No `except Exception` takes it for its own."""


@dataclasses.dataclass
class JobState:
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
_of_thread: contextvars.ContextVar[JobState] = contextvars.ContextVar("job")
_of_process: list[JobState] = []


@contextlib.contextmanager
def running(job: JobState) -> Iterator[None]:
    token = _of_thread.set(job)
    if job.count > 1:
        _of_process.append(job)
    try:
        yield
    finally:
        job.ending = job.ending or Ended()  # Releases threads that still wait for other hosts.
        _of_process[:] = [other for other in _of_process if other is not job]
        _of_thread.reset(token)


def current() -> JobState:
    return _of_thread.get(None) or next(iter(_of_process), None) or JobState()


def end(reason: BaseException) -> None:
    """Makes every host raise `reason`, or an error that quotes it. Any thread may call it."""
    current().end(reason)


def is_failing() -> bool:
    """Returns whether the job is unwinding for any cause but SIGTERM."""
    cause = current().ending or sys.exception()
    return cause is not None and not isinstance(cause, Stopped)


def index() -> int:
    """Returns this host's number. Host 0 runs the coordinator, and writes logs and exports."""
    return current().index


def count() -> int:
    return current().count


def in_background(function: Callable[..., Value], *arguments: Any) -> Future[Value]:
    future: Future[Value] = Future()

    def run() -> None:
        try:
            value = function(*arguments)
        except BaseException as error:
            _unfinished.discard(future)
            future.set_exception(error)
        else:
            _unfinished.discard(future)
            future.set_result(value)

    _unfinished.add(future)
    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future


def wait_for(future: Future[Value]) -> Value:
    """Returns the result, unless the job ends first. The grace time does not cut this short."""
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        current().check()
    return future.result()


def interruptible(function: Callable[..., Value], *arguments: Any) -> Value:
    """Calls `function`, but leaves it running if the job ends or its grace time runs out.

    Contexts that JAX keeps by thread, such as `jax.set_mesh`, must be entered inside `function`.
    """
    job, future = current(), in_background(function, *arguments)
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        if job.deadline is not None and time.monotonic() > job.deadline:
            job.end(
                Stopped(
                    "Stopped by SIGTERM. The step did not end within checkpoint.grace_seconds = "
                    f"{job.grace_seconds:g}, so the same command resumes from the last checkpoint."
                )
            )
        job.check()
    return future.result()

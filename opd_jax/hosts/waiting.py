"""Waits that can be given up.

A thread inside XLA runs no signal handler, and stays there for ever if another host has left. So
such calls get a thread of their own, and the caller watches both it and the job.
"""

import concurrent.futures
import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from opd_jax import errors
from opd_jax.hosts import job as jobs

Value = TypeVar("Value")

_POLL_SECONDS = 0.1
_unfinished: set[Future[Any]] = set()
errors.exit_blockers.append(lambda: bool(_unfinished))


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
    """The result, unless the job ends first. The grace time does not cut this short."""
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        jobs.current().check()
    return future.result()


def interruptible(function: Callable[..., Value], *arguments: Any) -> Value:
    """Calls `function`, but leaves it running if the job ends or its grace time runs out.

    Contexts that JAX keeps by thread, such as `jax.set_mesh`, must be entered inside `function`.
    """
    job, future = jobs.current(), in_background(function, *arguments)
    while not concurrent.futures.wait([future], _POLL_SECONDS).done:
        if job.deadline is not None and time.monotonic() > job.deadline:
            job.end(
                errors.Stopped(
                    "Stopped by SIGTERM. The step did not end within checkpoint.grace_seconds = "
                    f"{job.grace_seconds:g}, so the same command resumes from the last checkpoint."
                )
            )
        job.check()
    return future.result()

"""Whatever ends one host ends them all: SIGTERM, a mistake or a crash."""

import concurrent.futures
import contextlib
import ctypes
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from opd_jax import errors
from opd_jax.errors import Stopped, UserError
from opd_jax.hosts import exchange
from opd_jax.hosts import job as jobs

_WATCH_SECONDS = 0.5
# How long a command that has failed waits for the other hosts to leave with it.
_LEAVING_SECONDS = 30.0
_numbers = itertools.count()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Joins the cluster, if there is one. Every host then returns, or every host raises."""
    from opd_jax.hosts import cluster

    job = jobs.JobState(*cluster.join(), folder=f"opd_jax/{next(_numbers)}")
    with jobs.running(job):
        try:
            with _watching(job):
                yield
                exchange.barrier()
        except BaseException as error:
            # Once a job has ended, other errors are as a rule its effects.
            earlier = None if isinstance(error, UserError) else job.ending
            job.end(error)
            if job.store and _leave not in errors.exit_blockers:
                errors.exit_blockers.append(_leave)
            if earlier:
                raise earlier from None
            raise


@contextlib.contextmanager
def saving_on_sigterm(save: Callable[[], int], grace_seconds: float) -> Iterator[None]:
    """Inside, SIGTERM waits for the next `stop_if_asked`. `save` returns the step that it saved."""
    job = jobs.current()
    job.save, job.grace_seconds = save, grace_seconds
    try:
        yield
        stop_if_asked()
    finally:
        job.save = None
    if job.deadline is not None:  # It came after the hosts had agreed to go on.
        job.end(_stopped())
        job.check()


def stop_if_asked() -> None:
    """If any host has had a SIGTERM, all save and stop. Call it where the state is whole."""
    job = jobs.current()
    if job.save and any(exchange.all_gather(job.deadline is not None)):
        step = job.save()
        job.end(_stopped(f"after step {step}") if step else _stopped())
        job.check()


def _stopped(place: str = "from what was last saved") -> Stopped:
    return Stopped(f"Stopped by SIGTERM. The same command resumes {place}.")


@contextlib.contextmanager
def _watching(job: jobs.JobState) -> Iterator[None]:
    """Raises `Ended` in the main thread when the job ends, wherever in Python that thread is."""
    closed, handled_outside = threading.Event(), sys.exception()
    is_main = threading.current_thread() is threading.main_thread()

    def on_sigterm(*_: object) -> None:
        if not job.save:
            job.end(_stopped())
        elif job.deadline is None:
            job.deadline = time.monotonic() + job.grace_seconds
        # Cleaning up is never cut short. If this was another `except`, `watch` tries again.
        if not closed.is_set() and sys.exception() is handled_outside:
            job.check()

    def watch() -> None:
        while not closed.wait(_WATCH_SECONDS):
            job.hear_of_ending()
            if job.ending and is_main:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    watcher = threading.Thread(target=watch, daemon=True)
    with _handling_sigterm(on_sigterm) if is_main else contextlib.nullcontext():
        watcher.start()
        try:
            yield
        finally:
            closed.set()
            watcher.join()


@contextlib.contextmanager
def _handling_sigterm(handler: Callable[..., None]) -> Iterator[None]:
    # `signal` knows only the handlers that Python set. JAX's preemption service sets one in C++.
    address = ctypes.c_void_p
    get = ctypes.PYFUNCTYPE(address, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    put = ctypes.PYFUNCTYPE(address, ctypes.c_int, address)(("PyOS_setsig", ctypes.pythonapi))
    native, previous = get(signal.SIGTERM), signal.signal(signal.SIGTERM, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        if get(signal.SIGTERM) != native:
            put(signal.SIGTERM, native)


def _leave() -> bool:
    """If host 0 just exited, JAX would abort the others, and their exit codes would be lost."""
    import jax

    concurrent.futures.wait([jobs.in_background(jax.distributed.shutdown)], _LEAVING_SECONDS)
    return True

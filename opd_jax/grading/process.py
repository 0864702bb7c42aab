"""One grading process, seen from its parent: started on demand, killed when it overruns."""

import threading
import time
from concurrent.futures import CancelledError
from typing import Any, Literal

import psutil

from opd_jax.child_process import ChildProcess
from opd_jax.grading.attempt import GraderError

Verdict = bool | Literal["timeout", "error"]

_START_SECONDS = 300.0
_POLL_SECONDS = 0.05


class GradingProcess:
    """Belongs to one thread: Linux kills the process when the thread that started it ends."""

    def __init__(
        self, grader: bytes | None, seconds: float, memory_bytes: int, closed: threading.Event
    ) -> None:
        self._grader = grader
        self._seconds = seconds
        self._memory_bytes = memory_bytes
        self._closed = closed
        self._child: ChildProcess | None = None

    def judge(self, job: object) -> Verdict:
        if self._child is None or not self._child.alive:
            self._start()
        reply = self._exchange(job, self._seconds, self._memory_at_start + self._memory_bytes)
        if isinstance(reply, GraderError):
            raise reply
        if not isinstance(reply, bool):
            self.stop()
        return reply

    def stop(self) -> None:
        if self._child is not None:
            self._child.kill()
        self._child = None

    def _start(self) -> None:
        self.stop()
        self._child = ChildProcess(f"{__package__}.worker")
        self._connection = self._child.connection
        reply = self._exchange((self._grader, self._seconds), _START_SECONDS, float("inf"))
        if reply != "ready":
            self.stop()
            if isinstance(reply, GraderError):
                raise reply
            fate = "hung" if reply == "timeout" else "died"
            raise GraderError(f"A grading process {fate} while it loaded the grader.")
        self._memory_at_start = self._memory()

    def _exchange(self, message: object, seconds: float, memory_bytes: float) -> Any:
        try:
            self._connection.send(message)
            deadline = time.monotonic() + seconds
            while not self._connection.poll(_POLL_SECONDS):
                if self._closed.is_set():
                    raise CancelledError
                if time.monotonic() > deadline and not self._connection.poll():
                    return "timeout"
                if self._memory() > memory_bytes:
                    return "error"
            return self._connection.recv()
        except (EOFError, OSError):
            return "error"

    def _memory(self) -> int:
        # Resident memory, since a cap on address space breaks libraries that only reserve it.
        try:
            return psutil.Process(self._child.pid).memory_info().rss if self._child else 0
        except psutil.Error:
            return 0

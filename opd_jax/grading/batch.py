"""The grades of one `submit`, filled in by several threads."""

import contextlib
import threading
from concurrent.futures import Future, InvalidStateError

from opd_jax.grading.attempt import Grade


class Batch:
    def __init__(self, size: int) -> None:
        self.future: Future[list[Grade]] = Future()
        self._size = size
        self._grades: dict[int, Grade] = {}
        self._cancelled = False
        self._lock = threading.Lock()
        if size == 0:
            self.future.set_result([])

    def record(self, index: int, grade: Grade) -> None:
        with self._lock:
            self._grades[index] = grade
            complete = len(self._grades) == self._size
        if complete:
            with contextlib.suppress(InvalidStateError):  # Its owner cancelled it.
                self.future.set_result([self._grades[i] for i in range(self._size)])

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def cancel(self) -> None:
        # The second call is what wakes `concurrent.futures.wait`. It raises if made twice.
        with self._lock:
            first, self._cancelled = not self._cancelled, True
        if first and self.future.cancel():
            self.future.set_running_or_notify_cancel()

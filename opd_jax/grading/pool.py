"""Grades in the background, in processes that a pathological answer cannot keep."""

import atexit
import math
import os
import queue
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future
from typing import Self

from opd_jax.child_process import pickled
from opd_jax.errors import UserError, first_line
from opd_jax.grading import comparison, extraction, notation
from opd_jax.grading.attempt import Attempt, Grade, Grader, GraderError
from opd_jax.grading.batch import Batch
from opd_jax.grading.process import GradingProcess, Verdict
from opd_jax.grading.verdicts import SharedVerdicts


class GraderPool:
    """Grades attempts with `grader`, or with the built-in rules. Any thread may use it.

    Args:
        grader: A function of one `Attempt` that returns whether it is right.
        seconds: The time that one answer may take.
        workers: The most processes to start. By default half the cores, and at most 4.
        memory_bytes: How much a process may grow beyond its size at the start.
    """

    def __init__(
        self,
        grader: Grader | None = None,
        seconds: float = 5.0,
        workers: int | None = None,
        memory_bytes: int = 2**31,
    ) -> None:
        if not 0 < seconds < math.inf:
            raise UserError(f"The time limit for grading must be above 0 seconds, not {seconds}.")
        if workers is not None and workers < 1:
            raise UserError(f"Grading needs at least 1 worker, not {workers}.")
        self._grader = None if grader is None else _pickled(grader)
        self._seconds = seconds
        self._memory_bytes = memory_bytes
        self._workers = workers or max(1, min(4, (os.cpu_count() or 1) // 2))
        self._queue: queue.SimpleQueue[tuple[Batch, int, Attempt] | None] = queue.SimpleQueue()
        self._verdicts = SharedVerdicts()
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def submit(self, attempts: Iterable[Attempt]) -> Future[list[Grade]]:
        """Returns at once. The future raises `GraderError` if the grader is at fault."""
        attempts = list(attempts)
        batch = Batch(len(attempts))
        with self._lock:
            if self._closed.is_set():
                raise RuntimeError("The grader pool is closed.")
            for index, attempt in enumerate(attempts):
                self._queue.put((batch, index, attempt))
            if not self._threads:
                atexit.register(self.close)
                for _ in range(self._workers):
                    self._threads.append(threading.Thread(target=self._work, daemon=True))
                    self._threads[-1].start()
        return batch.future

    def close(self) -> None:
        """Ends the workers now, and cancels the futures that are not done."""
        with self._lock:
            self._closed.set()
            for _ in self._threads:
                self._queue.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _work(self) -> None:
        process = GradingProcess(self._grader, self._seconds, self._memory_bytes, self._closed)
        try:
            for batch, index, attempt in iter(self._queue.get, None):
                try:
                    if self._closed.is_set():
                        raise CancelledError
                    if not batch.future.done():
                        batch.record(index, self._grade(attempt, process))
                except CancelledError:
                    batch.cancel()
                except Exception as error:
                    batch.fail(error)
        finally:
            process.stop()

    def _grade(self, attempt: Attempt, process: GradingProcess) -> Grade:
        if self._grader is not None:
            return _as_grade(process.judge(attempt), None)
        extracted = extraction.final_answer(attempt)
        if extracted is None:
            unfinished = attempt.truncated or attempt.conclusion is None
            return Grade(False, None, "unfinished" if unfinished else "no_answer")
        if len(extracted) > notation.MAX_ANSWER_CHARACTERS:
            return Grade(False, extracted[: notation.MAX_ANSWER_CHARACTERS], "error")
        reference = extraction.reference_answer(attempt.answer)
        failures: list[Verdict] = []

        def algebra(*pair: str) -> bool:
            verdict = self._verdicts.get((pair[0], pair[1]), process.judge)
            if not isinstance(verdict, bool):
                failures.append(verdict)
            return verdict is True

        is_right = comparison.is_right(extracted, reference, attempt.prompt, algebra)
        return _as_grade(is_right or next(iter(failures), False), extracted)


def _as_grade(verdict: Verdict, extracted: str | None) -> Grade:
    if isinstance(verdict, bool):
        return Grade(verdict, extracted, "graded")
    return Grade(False, extracted, verdict)


def _pickled(grader: Grader) -> bytes:
    if not callable(grader):
        raise GraderError(f"A grader is a function of one Attempt, not {grader!r}.")
    try:
        return pickled(grader)
    except Exception as error:
        raise GraderError(
            f"The grader cannot be sent to another process: {first_line(error)}. "
            "Open files, locks and connections inside the function."
        ) from error

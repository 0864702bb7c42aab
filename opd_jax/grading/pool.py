"""Grades in the background, in processes that a pathological answer cannot keep."""

import atexit
import contextlib
import math
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, Literal, Self

from opd_jax.child_process import ChildProcess, pickled
from opd_jax.errors import UserError, first_line
from opd_jax.grading import comparison, extraction, notation
from opd_jax.grading.attempt import Attempt, Grade, Grader, GraderError

Failure = Literal["timeout", "error"]
Verdict = bool | Failure

_START_SECONDS = 300.0
_POLL_SECONDS = 0.05

Pair = tuple[str, str]

_CAPACITY = 50_000
# A timeout may be the fault of a busy machine, so it must not mark an answer wrong for good.
_RETRY_SECONDS = 300.0

# The built-in grader's feedback. A model may come to read it, so it says nothing of the reference.
_WRONG = "The final answer is wrong."
_NO_ANSWER = "The response gives no final answer, or none in the form that was asked for."
_UNFINISHED = "The response ended before it reached a final answer."


class _Submission:
    """Collects the grades of one `submit`, which several threads fill in."""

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


class GradingProcess:
    """Starts one grading process on demand, and kills it when it overruns.

    It belongs to one thread: Linux kills the process when the thread that started it ends.
    """

    def __init__(
        self, grader: bytes | None, seconds: float, memory_bytes: int, closed: threading.Event
    ) -> None:
        self._grader = grader
        self._seconds = seconds
        self._memory_bytes = memory_bytes
        self._closed = closed
        self._child: ChildProcess | None = None

    def judge(self, job: Attempt | Pair) -> Any:
        """Returns a `Failure`, or else a `Grade` for an attempt and a boolean for a pair."""
        if self._child is None or not self._child.alive:
            self._start()
        reply = self._exchange(job, self._seconds, self._memory_at_start + self._memory_bytes)
        if isinstance(reply, GraderError):
            raise reply
        if isinstance(reply, str):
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
        import psutil  # `selfcheck` imports this module, and runs without the package.

        # Resident memory, since a cap on address space breaks libraries that only reserve it.
        try:
            return psutil.Process(self._child.pid).memory_info().rss if self._child else 0
        except psutil.Error:
            return 0


class SharedVerdicts:
    """Judges each (answer, reference) pair once, however many responses and threads bring it."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[Pair, Future[Verdict]] = OrderedDict()
        self._retry_at: dict[Pair, float] = {}
        self._lock = threading.Lock()

    def get(self, pair: Pair, judge: Callable[[Pair], Verdict]) -> Verdict:
        mine: Future[Verdict] = Future()
        with self._lock:
            if pair in self._retry_at and self._retry_at[pair] <= time.monotonic():
                self._forget(pair)
            shared = self._verdicts.setdefault(pair, mine)
            self._verdicts.move_to_end(pair)
            if len(self._verdicts) > _CAPACITY:
                self._forget(next(iter(self._verdicts)))
        if shared is mine:
            try:
                mine.set_result(judge(pair))
            except Exception as error:
                mine.set_exception(error)
            if mine.exception() or not isinstance(mine.result(), bool):
                with self._lock:
                    self._retry_at[pair] = time.monotonic() + _RETRY_SECONDS
        return shared.result()

    def _forget(self, pair: Pair) -> None:
        self._verdicts.pop(pair, None)
        self._retry_at.pop(pair, None)


class GraderPool:
    """Grades attempts with `grader`, or with the built-in rules. Any thread may use it.

    Args:
        grader: A function of one `Attempt` whose result `rewards.grade_of` reads.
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
        self._queue: queue.SimpleQueue[tuple[_Submission, int, Attempt] | None] = (
            queue.SimpleQueue()
        )
        self._verdicts = SharedVerdicts()
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def submit(self, attempts: Iterable[Attempt]) -> Future[list[Grade]]:
        """Returns at once. The future raises `GraderError` if the grader is at fault."""
        attempts = list(attempts)
        submission = _Submission(len(attempts))
        with self._lock:
            if self._closed.is_set():
                raise RuntimeError("The grader pool is closed.")
            for index, attempt in enumerate(attempts):
                self._queue.put((submission, index, attempt))
            if not self._threads:
                atexit.register(self.close)
                for _ in range(self._workers):
                    self._threads.append(threading.Thread(target=self._work, daemon=True))
                    self._threads[-1].start()
        return submission.future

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
            for submission, index, attempt in iter(self._queue.get, None):
                try:
                    if self._closed.is_set():
                        raise CancelledError
                    if not submission.future.done():
                        submission.record(index, self._grade(attempt, process))
                except CancelledError:
                    submission.cancel()
                except Exception as error:
                    submission.fail(error)
        finally:
            process.stop()

    def _grade(self, attempt: Attempt, process: GradingProcess) -> Grade:
        if self._grader is not None:
            reply = process.judge(attempt)
            return reply if isinstance(reply, Grade) else Grade(False, None, reply, math.nan)
        extracted = extraction.final_answer(attempt)
        if extracted is None:
            if attempt.truncated or attempt.conclusion is None:
                return Grade(False, None, "unfinished", 0.0, feedback=_UNFINISHED)
            return Grade(False, None, "no_answer", 0.0, feedback=_NO_ANSWER)
        if len(extracted) > notation.MAX_ANSWER_CHARACTERS:
            return _as_grade("error", extracted[: notation.MAX_ANSWER_CHARACTERS])
        reference = extraction.reference_answer(attempt.answer)
        failures: list[Verdict] = []

        def algebra(given: str, wanted: str) -> bool:
            verdict = self._verdicts.get((given, wanted), process.judge)
            if not isinstance(verdict, bool):
                failures.append(verdict)
            return verdict is True

        is_right = comparison.is_right(extracted, reference, attempt.prompt, algebra)
        return _as_grade(is_right or next(iter(failures), False), extracted)


def _as_grade(verdict: Verdict, extracted: str) -> Grade:
    if isinstance(verdict, bool):
        feedback = "" if verdict else _WRONG
        return Grade(verdict, extracted, "graded", float(verdict), feedback=feedback)
    return Grade(False, extracted, verdict, 0.0)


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

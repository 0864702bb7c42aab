"""Runs inside a grading process: one job comes in, and one verdict goes out."""

import contextlib
import functools
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from opd_jax.child_process import run_child
from opd_jax.errors import first_line
from opd_jax.grading.attempt import Attempt, Grader, GraderError

_GRACE_SECONDS = 5.0


def serve(connection: Connection) -> None:
    pickled_grader, seconds = connection.recv()
    try:
        judge = _load(pickled_grader)
    except Exception as error:
        connection.send(GraderError(f"The grader could not be loaded: {_describe(error)}."))
        return
    connection.send("ready")
    while True:
        job = connection.recv()
        # The parent enforces the limit. Should it be gone, the kernel ends even a hang in C.
        signal.setitimer(signal.ITIMER_REAL, seconds + _GRACE_SECONDS)
        verdict: object
        try:
            verdict = judge(job)
        except GraderError as error:
            verdict = error
        except Exception:  # The answer was too much for the grader.
            verdict = "error"
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(verdict)


def _load(pickled_grader: bytes | None) -> Callable[[Any], bool]:
    if pickled_grader is not None:
        return functools.partial(_ask, pickle.loads(pickled_grader))
    from opd_jax.grading.equivalence import equivalent

    # The grammar and SymPy load more on first use, which no answer should pay for.
    equivalent(r"\frac{\sqrt{2}}{2} + \sin(x)", "0.5, (1, 2]")
    equivalent(r"\sin(x)", "x^2")
    return lambda pair: equivalent(*pair)


def _ask(grader: Grader, attempt: Attempt) -> bool:
    name = getattr(grader, "__name__", type(grader).__name__)
    where = f"for the response ending {attempt.response[-80:]!r}"
    try:
        result = grader(attempt)
    except (MemoryError, RecursionError):
        raise
    except BaseException as error:  # Also sys.exit(), which would pass for a crash.
        raise GraderError(
            f"The grader {name} raised {_describe(error)}, {where}. "
            "Fix it, or catch the exception and return False."
        ) from None
    finally:
        sys.stdout.flush()  # Workers are killed, so nothing else flushes a grader's prints.
    # NumPy's and SymPy's booleans count too, and so do 0 and 1.
    with contextlib.suppress(Exception):
        if getattr(result, "ndim", 0) == 0 and result in (True, False):
            return bool(result)
    raise GraderError(
        f"The grader {name} returned {repr(result)[:80]} {where}. It must return True or False."
    )


def _describe(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    place = f" (line {frames[0].lineno}, in {frames[0].name})" if frames else ""
    message = f": {first_line(error)}" if str(error).strip() else ""
    return f"{type(error).__name__}{message}{place}"


if __name__ == "__main__":
    run_child(serve)

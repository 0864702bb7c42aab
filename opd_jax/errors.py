"""These are the exceptions that end a command without a traceback, and the exit codes."""

import contextlib
import itertools
import logging
import math
import os
import re
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_KEY)$")
# A shorter value is no credential, and would match ordinary text.
_SHORTEST_SECRET = 8
# What a terminal obeys: control characters but for tab and newline, and overrides of direction.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_RETRY_SECONDS = 2, 10, 30
_MOST_GUESSES = 3

# Each says whether Python's own exit must be skipped, as when it would wait for work that cannot
# be cancelled.
exit_blockers: list[Callable[[], bool]] = []


class UserError(ValueError):
    """This reports a mistake in the config, the data, the models or the workdir, and its fix.

    The command line prints it and exits with code 2.
    """

    def __str__(self) -> str:
        # In a script, it is Python that prints the message.
        return _escaped(super().__str__())


class UnusableTemplate(UserError):
    """A template would give a model other prompts than its user means."""


class BrokenRun(UserError):
    """A run has diverged or cannot learn, and has exported nothing."""


class Alarmed(UserError):
    """This `UserError` says that `alarms.stop` ended the run. A restart will not help."""


class Stopped(Exception):
    """SIGTERM stopped the run, and the same call resumes it. The command line exits with 143."""


class Outage(Exception):
    """A server kept failing. The command line exits with code 1, which the launchers restart."""


class CheckFailed(Exception):
    """The self-check found a fault. The command line prints the verdict and exits with code 1."""


def report_failure(error: BaseException, if_interrupted: str) -> int:
    """Prints why a command ended, with a traceback only for a bug, and returns the exit code."""
    match error:
        case UserError() if is_outage(error):  # The launchers do not restart after a 2.
            advice = "This looks like a server's outage, so try again first."
            code, message = 1, f"error: {error} {advice}"
        case UserError():
            code, message = 2, f"error: {error}"
        case Outage():
            code, message = 1, f"error: {error}"
        case CheckFailed():
            code, message = 1, str(error)
        case Stopped():
            code, message = 143, str(error)
        case KeyboardInterrupt():
            code, message = 130, if_interrupted
        case _:
            code, message = 1, "".join(traceback.format_exception(error)).rstrip()
    print(printable(message), file=sys.stderr, flush=True)
    # Not any(): each must run, since one takes leave of the other hosts.
    if [blocker for blocker in exit_blockers if blocker()]:
        sys.stdout.flush()
        os._exit(code)
    return code


@contextlib.contextmanager
def in_users_code(what: str, fix: str = "") -> Iterator[None]:
    """Turns an exception into a `UserError` that names the last line of the user's that ran."""
    try:
        yield
    except (UserError, Stopped):
        raise
    except Exception as error:
        place = users_line(error)
        raise UserError(
            f"{what} failed{place}: {type(error).__name__}: {first_line(error)}. {fix}".strip()
        ) from error


def users_line(error: BaseException) -> str:
    """Returns " at FILE, line N" for the last line of the user's that ran, or else nothing."""
    installed = map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))
    libraries = (f"{Path(__file__).parent}{os.sep}", "<frozen", "<string>", *installed)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""


def place_of(function: object) -> str:
    """Returns a user's function as messages name it: with its file and line, if it has them."""
    function = getattr(function, "func", function)  # That of a `functools.partial`.
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(function, "__code__", getattr(type(function).__call__, "__code__", None))
    return f"{name} ({code.co_filename}, line {code.co_firstlineno})" if code else name


def is_outage(error: BaseException | None) -> bool:
    """Returns whether a server that was overloaded, failing or silent is among the causes."""
    if error is None:
        return False
    response = getattr(error, "response", None)
    statuses = getattr(response, "status_code", None), getattr(error, "code", None)
    is_busy = any(status in (408, 429, 500, 502, 503, 504) for status in statuses)
    is_silent = isinstance(error, Outage | TimeoutError | ConnectionError)
    return is_busy or is_silent or is_outage(error.__cause__)


def retried(
    request: Callable[[], _Result], may_pass: Callable[[Exception], bool], complaint: str
) -> _Result:
    """Repeats a request while it fails in a way that may pass, and in the end raises `Outage`."""
    pauses = list(_RETRY_SECONDS)
    while True:
        try:
            return request()
        except Exception as error:
            if isinstance(error, UserError) or not may_pass(error):
                raise
            failure = f"{complaint}: {first_line(error)}."
            if not pauses:
                raise Outage(
                    f"{failure} This looks like an outage. Check the connection, or run the same "
                    "command later."
                ) from error
        _log.warning("%s Trying again in %d s.", failure, pauses[0])
        time.sleep(pauses.pop(0))


def printable(text: str) -> str:
    """Returns text that is safe to show: it holds no secret, and nothing that a terminal obeys."""
    return _escaped(redacted(text))


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def redacted(text: str) -> str:
    """Replaces the values of variables such as HF_TOKEN, which a client's error can quote."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST_SECRET:
            text = text.replace(value.strip(), f"<{name}>")
    return text


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence with the known names that are close, or with all of them if none is."""
    names = sorted(known)
    return did_you_mean(typed, names) or (f"Choose from: {either(names)}." if names else "")


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Asks after the nearest names. It is empty if none is close, or if many are equally so."""
    slips = {name: _slips(typed, name) for name in known}
    fewest = min(slips.values(), default=math.inf)
    nearest = sorted(name for name, count in slips.items() if count == fewest < math.inf)
    return f"Did you mean {either(nearest)}?" if 0 < len(nearest) <= _MOST_GUESSES else ""


def either(names: Iterable[object]) -> str:
    """Lists alternatives, as in `a, b or c`."""
    *others, last = map(str, names)
    return f"{', '.join(others)} or {last}" if others else last


def _slips(typed: str, name: str) -> float:
    """Counts the edits that make `typed` into `name`, or returns infinity if it is another name.

    Parts that both have, such as a setting's section, are no sign of closeness.
    """
    ours, theirs = (re.findall(r"[^./:{}]+", text.lower()) for text in (typed, name))
    own = "_".join(part for part in ours if part not in theirs)
    other = "_".join(part for part in theirs if part not in ours)
    if not own:  # It only leaves parts out.
        return 1 if ours else math.inf
    edits = _edits(own, other)
    is_typo = edits <= max(1, len(own) // 3) and edits < max(len(own), len(other))
    lacks_words = set(own.split("_")) < set(other.split("_"))
    return edits if is_typo or lacks_words else math.inf


def _edits(a: str, b: str) -> int:
    """Counts the fewest letters to add, drop, change, or swap with their neighbour."""
    table = [[i + j for j in range(len(b) + 1)] for i in range(len(a) + 1)]
    for i, j in itertools.product(range(len(a)), range(len(b))):
        ways = [table[i][j] + (a[i] != b[j]), table[i][j + 1] + 1, table[i + 1][j] + 1]
        if i and j and (a[i - 1], a[i]) == (b[j], b[j - 1]):
            ways.append(table[i - 1][j - 1] + 1)
        table[i + 1][j + 1] = min(ways)
    return table[-1][-1]


def first_line(error: BaseException) -> str:
    """Returns another library's complaint, short enough to quote."""
    lines = [line.strip() for line in redacted(str(error)).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    # A line that ends in a colon only introduces the cause.
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300].rstrip(".")

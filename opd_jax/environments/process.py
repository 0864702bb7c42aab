"""One environment process, seen from its parent: replaced when it dies, its episodes replayed."""

import contextlib
import dataclasses
import signal
import threading
import time
from concurrent.futures import CancelledError
from typing import Any

from opd_jax.child_process import ChildProcess
from opd_jax.environments.protocol import Description, Turn
from opd_jax.errors import UserError

_BUILD_SECONDS = 600.0
_CLOSE_SECONDS = 5.0
_POLL_SECONDS = 0.05
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "PJRT_DEVICE": "CPU",
    "OMP_NUM_THREADS": "1",  # The workers are the parallelism.
    "PYTHONHASHSEED": "0",  # Sets of strings keep one order in all workers and runs.
}


class _Failure(Exception):
    """The environment raised, crashed or hung."""


@dataclasses.dataclass
class _Record:
    """Enough to play an episode again."""

    seed: int
    responses: list[str]
    turn: Turn


class EnvironmentProcess:
    """Belongs to one thread. It has one request open at a time, so a failure has one culprit."""

    def __init__(self, recipe: bytes, seconds: float, closed: threading.Event) -> None:
        self._recipe = recipe
        self._seconds = seconds
        self._closed = closed
        self._child: ChildProcess | None = None
        self._records: dict[int, _Record] = {}
        self._in_child: set[int] = set()

    def describe(self) -> Description:
        try:
            self._start()
            return self._ask(_BUILD_SECONDS, "describe")
        except _Failure as failure:
            self._kill()
            raise UserError(str(failure)) from None

    def reset(self, seeds: dict[int, int]) -> dict[int, Turn]:
        self._records = {number: _Record(seed, [], Turn()) for number, seed in seeds.items()}
        self._in_child.clear()
        if self._child is not None:
            with contextlib.suppress(_Failure):
                self._ask(_BUILD_SECONDS, "forget")
        return {number: self._advance(number, None) for number in seeds}

    def step(self, responses: dict[int, str]) -> dict[int, Turn]:
        return {number: self._advance(number, text) for number, text in responses.items()}

    def close(self) -> None:
        if self._child is not None:
            with contextlib.suppress(OSError):
                self._child.connection.send(("close", ()))
                self._child.connection.poll(_CLOSE_SECONDS)
        self._kill()

    def _advance(self, number: int, response: str | None) -> Turn:
        record = self._records[number]
        try:
            self._start()
            if response is None:
                record.turn = self._play(number)
            else:
                if number not in self._in_child and self._play(number) != record.turn:
                    raise _Failure(
                        "The environment's process was replaced, and the episode went differently "
                        "when played again. Make it depend only on its seed and actions."
                    )
                record.turn = self._ask(self._seconds, "step", number, response)
                record.responses.append(response)
        except _Failure as failure:
            record.turn = Turn(done=True, kind=record.turn.kind, failure=str(failure))
        return record.turn

    def _play(self, number: int) -> Turn:
        """Plays an episode from its seed up to where it stands."""
        record = self._records[number]
        self._ask(_BUILD_SECONDS, "build")
        turn: Turn = self._ask(self._seconds, "reset", number, record.seed)
        for response in record.responses:
            if not turn.done:
                turn = self._ask(self._seconds, "step", number, response)
        self._in_child.add(number)
        return turn

    def _start(self) -> None:
        if self._closed.is_set():
            raise CancelledError
        if self._child is not None and self._child.alive:
            return
        self._kill()
        self._child = ChildProcess(f"{__package__}.worker", _VARIABLES, silent=True)
        try:
            self._ask(_BUILD_SECONDS, "load", self._recipe)
        except _Failure:
            self._kill()
            raise

    def _kill(self) -> int:
        child, self._child = self._child, None
        self._in_child.clear()
        return child.kill() if child else 0

    def _ask(self, seconds: float, method: str, *arguments: object) -> Any:
        assert self._child is not None
        connection = self._child.connection
        try:
            connection.send((method, arguments))
            deadline = time.monotonic() + seconds
            while not connection.poll(_POLL_SECONDS):
                if self._closed.is_set():
                    self._kill()
                    raise CancelledError
                # A process that the environment forked can hold the pipe open after a crash.
                if not self._child.alive:
                    raise EOFError
                if time.monotonic() > deadline and not connection.poll():
                    self._kill()
                    limit = " (environment.timeout_seconds)" if seconds == self._seconds else ""
                    raise _Failure(f"The environment's {method} took over {seconds:g} s{limit}.")
            reply, error = connection.recv()
        except (EOFError, OSError):
            code = self._kill()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise _Failure(f"The environment's process died in {method}: {cause}.") from None
        if error is not None:
            raise _Failure(error)
        return reply

"""Plays many episodes at once, in processes whose failures cost one episode each."""

import functools
import logging
import math
import operator
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from opd_jax.child_process import pickled
from opd_jax.environments.process import EnvironmentProcess
from opd_jax.environments.protocol import Description, Turn
from opd_jax.errors import UserError, first_line

_MOST_DEFAULT_WORKERS = 32
_Value = TypeVar("_Value")


class EnvironmentPool:
    """Any thread may use it. Threads may step different episodes at the same time.

    Args:
        environment: A class, or `alfworld`, `webshop`, `package.module:Class` or `file.py:Class`.
        options: Keyword arguments for the class.
        history: How many past observations and actions a prompt holds.
        workers: The most processes to start. 0 is one a core, and at most 32.
        timeout_seconds: The time that one reset or one step of one episode may take.
    """

    def __init__(
        self,
        environment: str | type,
        options: Mapping[str, Any] | None = None,
        *,
        history: int = 2,
        workers: int = 0,
        timeout_seconds: float = 60.0,
    ) -> None:
        for key, value in (("history", history), ("workers", workers)):
            if value < 0:
                raise UserError(f"environment.{key} must be 0 or more, not {value}.")
        if not 0 < timeout_seconds < math.inf:
            raise UserError(f"environment.timeout_seconds must be above 0, not {timeout_seconds}.")
        try:
            recipe = pickled((environment, dict(options or {}), history))
        except Exception as error:
            raise UserError(
                f"The environment cannot be sent to another process: {first_line(error)}. "
                "Open files, locks and connections in its __init__."
            ) from error
        self.workers = workers or min(_MOST_DEFAULT_WORKERS, _cores())
        self._closed = threading.Event()
        self._processes = [
            EnvironmentProcess(recipe, timeout_seconds, self._closed) for _ in range(self.workers)
        ]
        # A lasting thread for each: a process must outlive whichever thread called first.
        self._threads = [ThreadPoolExecutor(1, "environment") for _ in range(self.workers)]
        self._homes: dict[int, int] = {}  # The worker of each running episode.
        self._description: Description | None = None

    def describe(self) -> Description:
        """Builds one environment. Raises `UserError` if that fails."""
        if self._description is None:
            self._description = self._wait(self._submit(0, EnvironmentProcess.describe))
            if self._description.note:
                _log_once(self._description.note)
        return self._description

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Turn]:
        """Starts an episode for each number, from its seed, and forgets all earlier ones."""
        self.describe()  # A wrong name or option is the run's failure, not an episode's.
        seeds = {number: operator.index(seed) for number, seed in seeds.items()}
        # Episodes of one seed stay together, where an environment can load their game once.
        order = sorted(seeds, key=seeds.__getitem__)
        used = min(self.workers, len(order))
        self._homes = {number: rank * used // len(order) for rank, number in enumerate(order)}
        return self._spread(EnvironmentProcess.reset, seeds)

    def step(self, responses: Mapping[int, str]) -> dict[int, Turn]:
        """Plays the model's text in each of these running episodes. The others wait."""
        for number, response in responses.items():
            if number not in self._homes:
                raise ValueError(f"Episode {number} is not running.")
            if not isinstance(response, str):
                raise TypeError(f"A response is a string, not {response!r:.80}.")
        return self._spread(EnvironmentProcess.step, responses)

    def close(self) -> None:
        """Calls each environment's `close`, unless its worker is busy, and ends the workers."""
        if self._closed.is_set():
            return
        self._closed.set()
        for thread, process in zip(self._threads, self._processes, strict=True):
            thread.submit(process.close)
        for thread in self._threads:
            thread.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _spread(
        self, method: Callable[..., dict[int, Turn]], values: Mapping[int, Any]
    ) -> dict[int, Turn]:
        shares: dict[int, dict[int, Any]] = {}
        for number, value in values.items():
            shares.setdefault(self._homes[number], {})[number] = value
        futures = [self._submit(worker, method, share) for worker, share in shares.items()]
        turns = {number: turn for future in futures for number, turn in self._wait(future).items()}
        for number, turn in turns.items():
            if turn.done:
                del self._homes[number]
        return {number: turns[number] for number in values}

    def _submit(
        self, worker: int, method: Callable[..., _Value], *arguments: object
    ) -> Future[_Value]:
        if self._closed.is_set():
            raise RuntimeError("The environment pool is closed.")
        return self._threads[worker].submit(method, self._processes[worker], *arguments)

    def _wait(self, future: Future[_Value]) -> _Value:
        try:
            return future.result()
        except KeyboardInterrupt:
            self.close()  # Python would wait for the threads before it exits.
            raise


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _log_once(note: str) -> None:
    logging.getLogger(__name__).info(note)

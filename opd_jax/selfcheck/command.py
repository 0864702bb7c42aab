"""This runs the checks in a worker process, since only a kill ends a kernel that hangs."""

import contextlib
import dataclasses
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from opd_jax import keeping, storage
from opd_jax.errors import CheckFailed, UserError, first_line
from opd_jax.selfcheck import results
from opd_jax.selfcheck.results import Result

MINUTES = 9.0
WORKER = sys.executable, "-m", "opd_jax.selfcheck.worker"
# To end the worker and to save.
_CLOSING_SECONDS = 3.0
# To import JAX, open the devices and meet the other hosts.
_START_SECONDS = 180.0

# Waits so many seconds for the worker's next message.
Listen = Callable[[float], dict[str, Any]]


class _Died(Exception):
    pass


def run(
    workdir: str | None,
    *,
    tiny: bool,
    minutes: float | None,
    only: str | None,
    worker: Sequence[str] = WORKER,
) -> None:
    """Prints a row for each check, and raises `CheckFailed` if one has failed."""
    minutes = MINUTES if minutes is None else minutes
    if not 0 < minutes <= 24 * 60:
        raise UserError(f"--minutes is {minutes:g}. Give more than 0 and at most 1440.")
    report = _Report(storage.locate(workdir or "runs/selfcheck") / "selfcheck.json")
    deadline = time.time() + 60 * minutes - _CLOSING_SECONDS
    orders = {"tiny": tiny, "only": only, "deadline": deadline, "whole_seconds": 60 * minutes}
    while not report.is_complete and time.time() < deadline:
        with _started(worker, orders | {"first": report.done}) as listen:
            _follow(listen, report, deadline, patience=max(minutes / MINUTES, 1))
    report.close()


class _Report:
    """The file lists every check from the start, so it is whole whenever the command is killed."""

    def __init__(self, path: Path) -> None:
        self._path, self.done, self._is_first_host = path, 0, True
        self._is_new = True
        self._device: dict[str, Any] = {}
        self._results = [Result("start", None, note=results.NOT_REACHED)]

    @property
    def is_complete(self) -> bool:
        return self.done == len(self._results)

    @property
    def _verdict(self) -> str:
        return results.verdict(self._results, self._device.get("platform"))

    def begin(self, device: dict[str, Any], names: Sequence[str], is_first_host: bool) -> None:
        if not self._device:
            self._device, self._is_first_host = device, is_first_host
            self._results = [Result(name, None, note=results.NOT_REACHED) for name in names]
            print(
                "{count} x {kind} on {hosts} host(s), with JAX {jax}".format(**device), flush=True
            )
            self._save()

    def add(self, result: Result) -> None:
        self._results[self.done] = result
        self.done += 1
        print(results.row(result), flush=True)
        self._save()

    def fail(self, note: str, seconds: float) -> None:
        self.add(Result(self._results[self.done].name, False, note=note, seconds=round(seconds, 1)))

    def cut_off(self, seconds: float) -> None:
        name = self._results[self.done].name
        self.add(Result(name, None, note=results.CUT_OFF, seconds=round(seconds, 1)))

    def close(self) -> None:
        for result in self._results[self.done :]:
            print(results.row(result))
        self._save()
        if self._is_first_host:
            print(f"The figures are in {self._path}", flush=True)
        if any(result.passed is False for result in self._results):
            raise CheckFailed(self._verdict)
        print(self._verdict)

    def _save(self) -> None:
        if not self._is_first_host:
            return
        content = {
            "device": self._device,
            "verdict": self._verdict,
            "checks": [*map(dataclasses.asdict, self._results)],
        }
        try:
            if self._is_new:  # Other devices may have given its figures.
                keeping.set_aside([self._path], "a new self-check takes its place")
                self._is_new = False
            storage.write_whole(self._path, json.dumps(content, indent=2) + "\n")
        except OSError as error:
            raise UserError(
                f"Cannot write {self._path}: {first_line(error)}. Give another --workdir."
            ) from error


def _follow(listen: Listen, report: _Report, deadline: float, patience: float) -> None:
    """Takes one worker's results, until it has finished, hangs or dies."""
    started, limit = time.time(), patience * _START_SECONDS
    try:
        hello = listen(min(limit, deadline - started))
        if "error" in hello:
            raise UserError(hello["error"])
        report.begin(hello["device"], list(hello["limits"]), hello["host"] == 0)
        while report.done < hello["first"]:
            report.fail("It ended another host's process.", 0)
        for seconds in list(hello["limits"].values())[report.done :]:
            started, limit = time.time(), patience * seconds
            report.add(Result(**listen(min(limit, deadline - started))))
    except queue.Empty:
        if started + limit < deadline:
            report.fail(f"It did not end within {limit:.0f} s.", limit)
        elif not report.is_complete:
            report.cut_off(time.time() - started)
    except _Died as error:
        report.fail(f"The process died with exit code {error}.", time.time() - started)


@contextlib.contextmanager
def _started(worker: Sequence[str], orders: dict[str, Any]) -> Iterator[Listen]:
    # A pipe of its own, since a library may print.
    ours, theirs = os.pipe()
    arguments = [*worker, json.dumps(orders | {"pipe": theirs})]
    # The worker exits when its input closes, so it never outlives this process.
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, pass_fds=[theirs]) as process:
        os.close(theirs)
        lines = queue.Queue[str]()

        def read() -> None:
            with os.fdopen(ours) as pipe:
                for line in pipe:
                    lines.put(line)
            lines.put("")

        def listen(seconds: float) -> dict[str, Any]:
            if line := lines.get(timeout=max(seconds, 0)):
                return json.loads(line)
            raise _Died(process.wait())

        threading.Thread(target=read, daemon=True).start()
        try:
            yield listen
            # Hosts take leave of each other.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSING_SECONDS / 2)
        finally:
            process.kill()

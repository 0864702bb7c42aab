"""A check records figures and holds them to limits. The results make a table and a verdict."""

import dataclasses
import math
import textwrap
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Skipped(Exception):
    """The check does not apply to these devices, for the reason given."""


@dataclasses.dataclass
class Result:
    """This is one entry of selfcheck.json's `checks`."""

    name: str
    # None if it was skipped.
    passed: bool | None = True
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Why it failed or was skipped.
    note: str = ""
    seconds: float = 0.0

    def record(self, **figures: float) -> None:
        for name, value in figures.items():
            # JSON has no NaN.
            self.figures[name] = float(f"{value:.4g}") if math.isfinite(value) else str(value)

    def at_most(self, limit: float, **figures: float) -> None:
        self.record(**figures)
        for name, value in figures.items():
            self.require(value <= limit, f"{name} is {value:.3g}, and its limit is {limit:.3g}.")

    def require(self, holds: Any, fault: str) -> None:
        if not holds:
            self.passed, self.note = False, f"{self.note} {fault}".strip()


class Check(NamedTuple):
    name: str
    run: Callable[[Result], None]
    # Its time limit in a self-check of the default length.
    seconds: float = 90.0
    # It starts only while this share of the whole time is left, which is kept for later checks.
    leaves: float = 0.0


NOT_REACHED = "The time ran out."
CUT_OFF = "It was still running when the time ran out."


def row(result: Result) -> str:
    outcome = {True: "ok", False: "FAILED", None: "skipped"}[result.passed]
    figures = " ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in result.figures.items()
    )
    lead = f"{result.name:<28}{outcome:<8}{result.seconds:>4.0f} s  "
    text = f"{result.note} {figures}".strip()
    lines = textwrap.wrap(text, 120 - len(lead), break_on_hyphens=False)
    return (lead + ("\n" + " " * len(lead)).join(lines)).rstrip()


def verdict(results: Sequence[Result], platform: str | None) -> str:
    if failed := [result.name for result in results if result.passed is False]:
        return f"FAILED: {', '.join(failed)}. Mend that before you train on these devices."
    passed = sum(result.passed is True for result in results)
    if not platform:
        return "Incomplete: the time ran out before the devices had started. Give more --minutes."
    if left := [result.name for result in results if result.note in (NOT_REACHED, CUT_OFF)]:
        return (
            f"Incomplete: {passed} checks passed and none failed, but the time ran out for "
            f"{len(left)}. Give more --minutes, or run them with --only={','.join(left)}"
        )
    where = "a CPU. JAX found no accelerator here" if platform == "cpu" else "these devices"
    return f"Passed: all {passed} checks that apply to {where}."


def relative_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.asarray(actual, float) - expected) / np.linalg.norm(expected))


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Returns the function's result, and the seconds until that was ready."""
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - started


def per_turn(loop: Callable[[int], Any], turns: int) -> tuple[Any, float]:
    """Returns `loop(turns)`, and the seconds of one turn without what the loop does only once."""
    timed(loop, 1)
    once = min(timed(loop, 1)[1] for _ in range(3))
    runs = [timed(loop, turns)[1] for _ in range(2)]
    result, last = timed(loop, turns)
    whole = min(*runs, last)
    # On a busy CPU, noise can outweigh the difference.
    return result, (whole - once) / (turns - 1) if whole > once else whole / turns

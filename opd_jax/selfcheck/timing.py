"""These time work on a device."""

import time
from collections.abc import Callable
from typing import Any

import jax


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

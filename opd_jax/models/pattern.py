"""A pattern of layers becomes a few nested scans, so a program does not grow with the depth.

Gemma 3's 34 layers, for example, are five periods of five sliding layers and a full one, and then
four sliding ones. That is three bodies to compile.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Run(NamedTuple):
    """So many layers of one kind follow each other."""

    kind: int
    length: int


class Stretch(NamedTuple):
    period: tuple[Run, ...]
    repeats: int


def stretches(kinds: Sequence[int]) -> list[Stretch]:
    """Takes each layer's kind, and from the first on the period whose repeats cover the most."""
    runs, found = tuple(Run(kind, len([*own])) for kind, own in itertools.groupby(kinds)), []
    while runs:
        candidates = [Stretch(runs[:n], _repeats(runs, n)) for n in range(1, len(runs) + 1)]
        found.append(max(candidates, key=lambda own: len(own.period) * (own.repeats - 1)))
        runs = runs[len(found[-1].period) * found[-1].repeats :]
    return found


def _repeats(runs: tuple[Run, ...], size: int) -> int:
    return next(n for n in itertools.count(1) if runs[n * size : (n + 1) * size] != runs[:size])


def scan(
    layers: Sequence[Callable[[Any, jax.Array], tuple[Any, Any]]], kinds: Sequence[int], carry: Any
) -> tuple[Any, list[Any]]:
    """Calls `layers[kind](carry, index)` for each layer, with its index among those of its kind.

    It returns the last carry, and for each kind its layers' second results, stacked.
    """

    def period(runs: tuple[Run, ...], done: list[int], carry: Any, turn: Any) -> tuple[Any, Any]:
        results = collections.defaultdict(list)
        for place, (kind, length) in enumerate(runs):
            first = done[kind] + turn * _count(runs, kind) + _count(runs[:place], kind)
            carry, own = _scan(layers[kind], carry, first, length)
            results[kind].append(own)
        return carry, {kind: _joined(own) for kind, own in results.items()}

    done, found = [0] * len(layers), [list[Any]() for _ in layers]
    for runs, repeats in stretches(kinds):
        carry, results = _scan(functools.partial(period, runs, done), carry, 0, repeats)
        for kind, own in results.items():
            found[kind].append(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), own))
            done[kind] += repeats * _count(runs, kind)
    return carry, [_joined(own) for own in found]


def _count(runs: Sequence[Run], kind: int) -> int:
    return sum(run.length for run in runs if run.kind == kind)


def _scan(body: Callable[..., Any], carry: Any, first: Any, length: int) -> tuple[Any, Any]:
    if length > 1:
        return jax.lax.scan(body, carry, first + jnp.arange(length))
    carry, result = body(carry, jnp.int32(first))
    return carry, jax.tree.map(lambda x: x[None], result)


def _joined(stacks: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *stacks)

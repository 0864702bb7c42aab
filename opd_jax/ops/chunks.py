"""Cuts the time axis into chunks, so that a loop can bound what exists at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def even_size(total: int, limit: int) -> int:
    """The part size up to `limit` that covers `total` in the fewest parts, with least padding."""
    parts = -(-total // max(limit, 1))
    return -(-total // parts)


def split_time(array_BT: jax.Array, size: int) -> jax.Array:
    """[B, T, ...] to [chunks, B, size, ...], padded with zeros."""
    rows, length, *rest = array_BT.shape
    padded = jnp.pad(array_BT, [(0, 0), (0, -length % size)] + [(0, 0)] * len(rest))
    return padded.reshape(rows, -1, size, *rest).swapaxes(0, 1)


def join_time(chunks: jax.Array, length: int) -> jax.Array:
    """The inverse of `split_time`."""
    count, rows, size, *rest = chunks.shape
    return chunks.swapaxes(0, 1).reshape(rows, count * size, *rest)[:, :length]


def map_time(function: Callable[..., Any], *arrays_BT: jax.Array, limit: int) -> Any:
    """Applies `function` to at most `limit` positions at a time, and joins its results."""
    length = arrays_BT[0].shape[1]
    size = even_size(length, limit)
    if size == length:
        return function(*arrays_BT)
    chunks = [split_time(array, size) for array in arrays_BT]
    results = jax.lax.map(lambda chunk: function(*chunk), chunks)
    return jax.tree.map(lambda result: join_time(result, length), results)

"""Cuts the time axis into chunks, so that a loop can bound what exists at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def even_size(total: int, limit: int) -> int:
    """The part size up to `limit` that covers `total` in the fewest parts, with least padding."""
    parts = -(-total // max(limit, 1))
    return -(-total // parts)


def padded(array: jax.Array, axis: int, multiple: int, value: float = 0) -> jax.Array:
    """Filled at the end of `axis`, up to a multiple."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding, constant_values=value)


def split_time(array_BT: jax.Array, size: int) -> jax.Array:
    """[B, T, ...] to [chunks, B, size, ...], padded with zeros."""
    rows, _, *rest = array_BT.shape
    return padded(array_BT, 1, size).reshape(rows, -1, size, *rest).swapaxes(0, 1)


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


def sum_into(values_BU: jax.Array, places_BU: jax.Array, length: int) -> jax.Array:
    """[B, length]: each row's values, added up by their places. Places past the end are dropped."""
    return jax.vmap(lambda x, places: jax.ops.segment_sum(x, places, length))(values_BU, places_BU)

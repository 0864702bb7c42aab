"""Micro-batches of rows of like length, each computed only as far as its longest row needs.

Shapes are fixed when a program is compiled, so there is one for the cap and one for each of a few
shorter lengths. The responses' lengths decide how often each runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.ops import chunks
from opd_jax.step import microbatches

# A shorter bucket saves less than it costs to compile.
SHORTEST = 64
# Under a cap that suits the task, most tokens are in responses that need one of so many halves.
_SPLIT_HALVES = 3
# So many positions of prompts and responses weigh little on any device.
LEAST_ROOM = 2048


def lengths(settings: schema.Settings, cap: int, platform: str = "") -> tuple[int, ...]:
    """From the cap down: its halves and, if more are allowed, three quarters of the longest."""
    # No TPU compiler has seen more than one, so there it takes a setting.
    is_single = (platform or sharding.platform()) == "tpu" or settings.rollout.ignore_stop
    count = settings.train.length_buckets or (1 if is_single else cap)
    halves = [-(-cap // 2**times) for times in range(cap.bit_length())]
    between = [-(-3 * length // 4) for length in halves[:_SPLIT_HALVES]]
    shorter = dict.fromkeys(length for length in halves + between if SHORTEST <= length < cap)
    return cap, *sorted([*shorter][: count - 1], reverse=True)


def run(
    function: Callable[[Any, int], Any],
    rows_R: Any,
    lengths_R: jax.Array,
    buckets: tuple[int, ...],
    tokens: int,
    prompt: int = 0,
) -> Any:
    """Calls `function(rows_B, length)` on micro-batches, whose rows end within `length`.

    The scalars that it returns are summed. Its arrays, [B, ...], come back as [R, ...] in the rows'
    own order, with zeros where they were cut short. Rows of zeros fill the last micro-batch.

    A micro-batch has at most `tokens` on a shard, or one row. A row also attends over `prompt`
    positions, and with those a micro-batch that is past `LEAST_ROOM` is no larger than the cap's,
    for which the layout was chosen.
    """
    count, shards = len(lengths_R), sharding.row_shards()
    order_R = jnp.argsort(-lengths_R)
    dealt = jax.tree.map(lambda x_R: _dealt(x_R[order_R], shards), rows_R)
    depth = -(-count // shards)

    room = (prompt + buckets[0]) * microbatches.rows_per_shard(count, buckets[0], tokens, shards)
    room = max(room, LEAST_ROOM)
    done, results = jnp.int32(0), None
    for length, shorter in zip(buckets, (*buckets[1:], 0), strict=True):
        size = min(
            microbatches.rows_per_shard(count, length, tokens, shards),
            microbatches.rows_per_shard(count, prompt + length, room, shards),
        )

        def on_microbatch(start: jax.Array, length: int = length, size: int = size) -> Any:
            take = functools.partial(_take, places=start + jnp.arange(size))
            return function(jax.tree.map(take, dealt), length)

        traced, shapes = microbatches.traced_once(on_microbatch)
        if results is None:
            results = jax.tree.map(lambda x: _empty(x, depth, shards), shapes)

        def advance(carry: Any, traced: Any = traced, size: int = size) -> Any:
            start, results = carry
            put = functools.partial(_put, places=start + jnp.arange(size))
            return start + size, jax.tree.map(put, results, traced(start))

        def has_rows_too_long_for_the_next(carry: Any, shorter: int = shorter) -> jax.Array:
            return carry[0] * shards < (lengths_R > shorter).sum()

        done, results = jax.lax.while_loop(has_rows_too_long_for_the_next, advance, (done, results))

    place_R = jnp.argsort(order_R)
    return jax.tree.map(
        lambda x: sharding.constrain(jax.lax.collapse(x, 0, 2)[place_R], "rows") if x.ndim else x,
        results,
    )


def _dealt(sorted_R: jax.Array, shards: int) -> jax.Array:
    """[depth, shards, ...], like cards: every shard then has its part of any run of rows."""
    filled = chunks.padded(sorted_R, 0, shards)
    return sharding.constrain(filled.reshape(-1, shards, *sorted_R.shape[1:]), None, "rows")


def _empty(like: Any, depth: int, shards: int) -> jax.Array:
    if not like.shape:
        return jnp.zeros((), like.dtype)
    return sharding.constrain(jnp.zeros((depth, shards, *like.shape[1:]), like.dtype), None, "rows")


def _take(dealt: jax.Array, places: jax.Array) -> jax.Array:
    taken = dealt.at[places].get(mode="fill", fill_value=0)
    return sharding.constrain(jax.lax.collapse(taken.swapaxes(0, 1), 0, 2), "rows")


def _put(dealt: jax.Array, new_B: jax.Array, places: jax.Array) -> jax.Array:
    if not new_B.ndim:
        return dealt + new_B
    new = new_B.reshape(-1, len(places), *new_B.shape[1:]).swapaxes(0, 1)
    corner = places, *map(slice, new.shape[1:])
    return sharding.constrain(dealt.at[corner].set(new, mode="drop"), None, "rows")

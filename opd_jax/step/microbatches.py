"""A loop takes a batch through a model, a micro-batch of rows at a time.

The four loops are called alike, and differ only in speed and memory:

    @contextlib.contextmanager
    def prefilled(prompts):
        prefix = model.prefill(prompts.student, dtype)
        yield lambda rows: model.extend(prefix, rows.prompt_R, rows.ids_RT, dtype)

    hidden_RTD = loop(prefilled, batch)

What `prefilled` yields gets micro-batches of the rows that continue its prompts. The scalars that
it returns are summed. Its arrays, [B, ...], come back as [R, ...] in the rows' own order, with
zeros where a loop skipped padding. Rows of zeros fill a micro-batch. A micro-batch has at most
`tokens` positions on a shard, or one row.
"""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.ops import chunks
from opd_jax.types import Batch, PromptPair, Rows

Prefilled = Callable[[PromptPair], AbstractContextManager[Callable[[Rows], Any]]]

# Stands for a `train.microbatch_tokens` of 0 where nothing has chosen another. It suits a CPU.
DEFAULT_TOKENS = 512
# A shorter bucket saves less than it costs to compile.
SHORTEST_BUCKET = 64
# Under a cap that suits the task, most tokens are in responses that need one of so many halves.
_SPLIT_HALVES = 3
# So many positions of prompts and responses weigh little on any device.
LEAST_ROOM = 2048


class MicrobatchLoop(Protocol):
    def __call__(self, prefilled: Prefilled, batch: Batch) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Even:
    """This prefills all the prompts at once, and computes every row to the cap."""

    tokens: int

    def __call__(self, prefilled: Prefilled, batch: Batch) -> Any:
        count, cap = batch.rows.ids_RT.shape
        with prefilled(batch.prompts) as function:
            stack = jax.lax.map(function, _split(batch.rows, _size(count, cap, self.tokens)))
        return _joined(stack, count)


@dataclasses.dataclass(frozen=True)
class Bucketed:
    """This prefills all the prompts at once, and cuts rows of like length to one of `lengths`.

    Shapes are fixed when a program is compiled, so the body is compiled for each of these, and the
    responses decide how often each runs. With their prompts' positions, the rows of a micro-batch
    that is past `LEAST_ROOM` are no more than the cap's, for which the layout was chosen.
    """

    tokens: int
    lengths: tuple[int, ...]

    def __call__(self, prefilled: Prefilled, batch: Batch) -> Any:
        rows, shards = batch.rows, sharding.row_shards()
        if rows.alignment:  # The teacher's positions cannot be cut by the student's lengths.
            return Even(self.tokens)(prefilled, batch)
        count, prompt = len(rows.lengths_R), max(own.ids_PS.shape[1] for own in batch.prompts)
        order_R = jnp.argsort(-rows.lengths_R)
        dealt = jax.tree.map(lambda x_R: _dealt(x_R[order_R], shards), rows)
        room = (prompt + self.lengths[0]) * rows_per_shard(
            count, self.lengths[0], self.tokens, shards
        )
        done, results = jnp.int32(0), None
        with prefilled(batch.prompts) as function:
            body = _traced_once(function)
            for length, shorter in zip(self.lengths, (*self.lengths[1:], 0), strict=True):
                size = min(
                    rows_per_shard(count, length, self.tokens, shards),
                    rows_per_shard(count, prompt + length, max(room, LEAST_ROOM), shards),
                )
                take = functools.partial(_take, dealt, size, length)
                shapes = body.eval_shape(take(done))
                if results is None:
                    results = jax.tree.map(lambda x: _empty(x, -(-count // shards), shards), shapes)
                too_long = (rows.lengths_R > shorter).sum()
                done, results = _run_bucket(body, take, size, -(-too_long // shards), done, results)
        place_R = jnp.argsort(order_R)
        return jax.tree.map(
            lambda x: (
                sharding.constrain(jax.lax.collapse(x, 0, 2)[place_R], "rows") if x.ndim else x
            ),
            results,
        )


@dataclasses.dataclass(frozen=True)
class WithPrompts:
    """This prefills each row's own prompt in its micro-batch, and skips the last rows if empty."""

    tokens: int

    def __call__(self, prefilled: Prefilled, batch: Batch) -> Any:
        size, count = _size_with_prompts(batch, self.tokens), len(batch.rows.lengths_R)
        own = jax.tree.map(lambda x_P: x_P[batch.rows.prompt_R], batch.prompts)
        # With no index, a row finds its prompt on its own shard.
        parts = _split(Batch(own, batch.rows._replace(prompt_R=None)), size)  # type: ignore[arg-type]

        @_traced_once
        def body(index: jax.Array) -> Any:
            part = jax.tree.map(lambda x: x[index], parts)
            with prefilled(part.prompts) as function:
                return function(part.rows)

        def fill(index: jax.Array, stack: Any) -> Any:
            return jax.tree.map(lambda all_, x: all_.at[index].set(x), stack, body(index))

        shapes = body.eval_shape(jnp.int32(0))
        zeros = jax.tree.map(lambda x: jnp.zeros((-(-count // size), *x.shape), x.dtype), shapes)
        return _joined(
            jax.lax.fori_loop(jnp.int32(0), -(-_used(batch.rows) // size), fill, zeros), count
        )


@dataclasses.dataclass(frozen=True)
class ByDistinctPrompts:
    """This is `WithPrompts` for rows of which some share a prompt, which it prefills only once."""

    tokens: int

    def __call__(self, prefilled: Prefilled, batch: Batch) -> Any:
        rows, size = batch.rows, _size_with_prompts(batch, self.tokens)
        count, used = len(rows.lengths_R), _used(rows)
        is_first_R = (jnp.diff(rows.prompt_R, prepend=-1) != 0) & (jnp.arange(count) < used)
        distinct_R = jnp.cumsum(is_first_R) - 1
        (firsts,) = jnp.nonzero(is_first_R, size=count + size, fill_value=count)

        def of_prompts(part: jax.Array) -> Any:
            edges = jax.lax.dynamic_slice_in_dim(firsts, part * size, size + 1)
            start, end = edges[0], jnp.minimum(edges[-1], used)
            own = rows._replace(prompt_R=distinct_R - part * size)
            with prefilled(_taken(batch.prompts, _taken(rows.prompt_R, edges[:-1]))) as function:

                def of_rows(index: jax.Array) -> Any:
                    row_B = start + index * size + jnp.arange(size)
                    row_B = jnp.where(row_B < end, row_B, count)
                    results = function(_taken(own, row_B))
                    return jax.tree.map(
                        lambda x: _spread(x, row_B, count) if x.ndim else x, results
                    )

                return _summed(of_rows, -(-(end - start) // size))

        return _summed(of_prompts, -(-is_first_R.sum() // size))


def bucket_lengths(cap: int, count: int) -> tuple[int, ...]:
    """Returns the cap, its halves and, if `count` allows more, three quarters of the longest."""
    halves = [-(-cap // 2**times) for times in range(cap.bit_length())]
    between = [-(-3 * length // 4) for length in halves[:_SPLIT_HALVES]]
    shorter = dict.fromkeys(n for n in halves + between if SHORTEST_BUCKET <= n < cap)
    return cap, *sorted([*shorter][: count - 1], reverse=True)


def rows_per_shard(rows: int, length: int, tokens: int, row_shards: int) -> int:
    """Returns how many rows of `length` make at most `tokens` on one shard, and at least one."""
    return chunks.even_size(-(-rows // row_shards), (tokens or DEFAULT_TOKENS) // length)


def _size(rows: int, length: int, tokens: int) -> int:
    return sharding.row_shards() * rows_per_shard(rows, length, tokens, sharding.row_shards())


def _size_with_prompts(batch: Batch, tokens: int) -> int:
    count, cap = batch.rows.ids_RT.shape
    return _size(count, batch.prompts.student.ids_PS.shape[1] + cap, tokens)


def _used(rows: Rows) -> jax.Array:
    """Returns how many rows there are before those that are all padding."""
    return jnp.where(rows.lengths_R > 0, jnp.arange(len(rows.lengths_R)) + 1, 0).max()


# A loop needs the shapes of its body's results beforehand. This way, asking traces it only once.
_traced_once = functools.partial(jax.jit, inline=True)


def _split(tree_R: Any, size: int) -> Any:
    def split(x_R: jax.Array) -> jax.Array:
        parts = chunks.padded(x_R, 0, size).reshape(-1, size, *x_R.shape[1:])
        return sharding.constrain(parts, None, "rows")

    return jax.tree.map(split, tree_R)


def _joined(stack: Any, count: int) -> Any:
    return jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2)[:count] if x.ndim > 1 else x.sum(), stack
    )


def _dealt(sorted_R: jax.Array, shards: int) -> jax.Array:
    """Deals rows like cards, [depth, shards, ...], so every shard has its part of any run."""
    filled = chunks.padded(sorted_R, 0, shards)
    return sharding.constrain(filled.reshape(-1, shards, *sorted_R.shape[1:]), None, "rows")


def _empty(like: Any, depth: int, shards: int) -> jax.Array:
    if not like.shape:
        return jnp.zeros((), like.dtype)
    return sharding.constrain(jnp.zeros((depth, shards, *like.shape[1:]), like.dtype), None, "rows")


def _take(dealt: Rows, size: int, length: int, start: jax.Array) -> Rows:
    def take(x: jax.Array) -> jax.Array:
        taken = x.at[start + jnp.arange(size)].get(mode="fill", fill_value=0)
        x_B = sharding.constrain(jax.lax.collapse(taken.swapaxes(0, 1), 0, 2), "rows")
        return x_B[:, :length] if x_B.ndim > 1 else x_B

    return jax.tree.map(take, dealt)


def _run_bucket(
    body: Callable[[Rows], Any],
    take: Callable[[jax.Array], Rows],
    size: int,
    end: jax.Array,
    start: jax.Array,
    results: Any,
) -> tuple[jax.Array, Any]:
    def advance(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        start, results = carry

        def put(dealt: jax.Array, new_B: jax.Array) -> jax.Array:
            if not new_B.ndim:
                return dealt + new_B
            new = new_B.reshape(-1, size, *new_B.shape[1:]).swapaxes(0, 1)
            corner = start + jnp.arange(size), *map(slice, new.shape[1:])
            return sharding.constrain(dealt.at[corner].set(new, mode="drop"), None, "rows")

        return start + size, jax.tree.map(put, results, body(take(start)))

    return jax.lax.while_loop(lambda carry: carry[0] < end, advance, (start, results))


def _taken(tree_R: Any, row_B: jax.Array) -> Any:
    """Takes these rows, and zeros for one past the last."""
    return jax.tree.map(
        lambda x_R: sharding.constrain(x_R.at[row_B].get(mode="fill", fill_value=0), "rows"), tree_R
    )


def _spread(x_B: jax.Array, row_B: jax.Array, count: int) -> jax.Array:
    return jnp.zeros((count, *x_B.shape[1:]), x_B.dtype).at[row_B].set(x_B, mode="drop")


def _summed(function: Callable[[jax.Array], Any], count: jax.Array) -> Any:
    body = _traced_once(function)
    zeros = jax.tree.map(jnp.zeros_like, body.eval_shape(jnp.int32(0)))
    return jax.lax.fori_loop(
        jnp.int32(0), count, lambda i, sums: jax.tree.map(jnp.add, sums, body(i)), zeros
    )

"""Splits rows into micro-batches of one shape."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from opd_jax import sharding
from opd_jax.ops import chunks

Tree = TypeVar("Tree")

# Stands for a `train.microbatch_tokens` of 0 where nothing has chosen another. It suits a CPU.
DEFAULT_TOKENS = 512


def rows_per_shard(rows: int, length: int, tokens: int, row_shards: int) -> int:
    """Whole rows of `length` that make at most `tokens` on one shard, and at least one row."""
    return chunks.even_size(-(-rows // row_shards), (tokens or DEFAULT_TOKENS) // length)


def split(tree_R: Tree, length: int, tokens: int) -> Tree:
    """[R, ...] to [micro-batches, B, ...]. Rows of zeros fill the last one."""
    rows, shards = len(jax.tree.leaves(tree_R)[0]), sharding.row_shards()
    size = shards * rows_per_shard(rows, length, tokens, shards)

    def split_array(array_R: jax.Array) -> jax.Array:
        padded = chunks.padded(array_R, 0, size)
        return sharding.constrain(padded.reshape(-1, size, *array_R.shape[1:]), None, "rows")

    return jax.tree.map(split_array, tree_R)


def traced_once(function: Callable[[jax.Array], Tree]) -> tuple[Callable[[jax.Array], Tree], Tree]:
    """A loop's body, and the shapes of its results, which the loop needs beforehand."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(jnp.int32(0))
    structure = jax.tree.structure(shapes)
    return lambda index: jax.tree.unflatten(structure, jaxpr_as_fun(traced)(index)), shapes


def map_first(function: Callable[..., Tree], batches: tuple[Any, ...], rows: jax.Array) -> Tree:
    """`lax.map` over the micro-batches that hold the first `rows` rows. The others give zeros."""
    count, size = jax.tree.leaves(batches)[0].shape[:2]
    run, shapes = traced_once(lambda index: function(*jax.tree.map(lambda x: x[index], batches)))

    def fill(index: jax.Array, results: Tree) -> Tree:
        return jax.tree.map(lambda stack, x: stack.at[index].set(x), results, run(index))

    zeros = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(0, -(-rows // size), fill, zeros)


def map_responses(
    function: Callable[..., Any], ids_PGT: jax.Array, tokens: int, *more_PG: Any
) -> Any:
    """Calls `function(prompt_B, ids_BT, *more_B)` on each micro-batch. Results are [P, G, ...]."""
    prompts, group, length = ids_PGT.shape
    rows = prompts * group
    by_row = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (ids_PGT, *more_PG))
    batches = split((jnp.arange(rows) // group, *by_row), length, tokens)
    results = jax.lax.map(lambda batch: function(*batch), batches)
    return jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2)[:rows].reshape(prompts, group, *x.shape[2:]), results
    )

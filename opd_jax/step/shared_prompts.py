"""Rows with prompts of their own, of which neighbours may be equal. Those are computed once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.step import loss, microbatches
from opd_jax.step.gradients import AddMicrobatch, OverRows, Totals


def is_on(settings: schema.Settings) -> bool:
    # Shards would exchange their prompts' keys, and no TPU compiler has seen these loops.
    chosen = settings.train.share_prompts
    is_wanted = (
        (sharding.row_shards() == 1 and sharding.platform() != "tpu") if chosen is None else chosen
    )
    return is_wanted and bool(settings.environment.name) and settings.rollout.group_size > 1


def run(
    with_prompts: Callable[[Any, OverRows], Totals],
    prompts_R: Any,
    rows: loss.Rows,
    weights_RT: jax.Array,
    size: int,
) -> Totals:
    """Takes `size` distinct prompts at a time, and for those their rows, `size` at a time."""
    count, real_rows = len(weights_RT), (rows.lengths_B > 0).sum()
    differs = [(x[1:] != x[:-1]).any(range(1, x.ndim)) for x in jax.tree.leaves(prompts_R)]
    is_first_R = jnp.append(True, jnp.stack(differs).any(0)) & (jnp.arange(count) < real_rows)
    prompt_R = jnp.cumsum(is_first_R) - 1
    (firsts,) = jnp.nonzero(is_first_R, size=count + size, fill_value=count)

    def of_prompts(batch: jax.Array) -> Totals:
        edges = jax.lax.dynamic_slice_in_dim(firsts, batch * size, size + 1)
        start, end = edges[0], jnp.minimum(edges[-1], real_rows)

        def over_rows(add: AddMicrobatch) -> Totals:
            def of_rows(index: jax.Array) -> Totals:
                row_B = start + index * size + jnp.arange(size)
                row_B = jnp.where(row_B < end, row_B, count)
                own = rows._replace(prompt_B=prompt_R - batch * size)
                totals = add(*_taken((own, weights_RT), row_B))
                return jax.tree.map(lambda x: _spread(x, row_B, count) if x.ndim else x, totals)

            return _summed(of_rows, -(-(end - start) // size))

        return with_prompts(_taken(prompts_R, edges[:-1]), over_rows)

    return _summed(of_prompts, -(-is_first_R.sum() // size))


def _taken(tree_R: Any, row_B: jax.Array) -> Any:
    """A row past the last is zeros."""
    return jax.tree.map(
        lambda x_R: sharding.constrain(x_R.at[row_B].get(mode="fill", fill_value=0), "rows"), tree_R
    )


def _spread(x_B: jax.Array, row_B: jax.Array, count: int) -> jax.Array:
    return jnp.zeros((count, *x_B.shape[1:]), x_B.dtype).at[row_B].set(x_B, mode="drop")


def _summed(function: Callable[[jax.Array], Totals], count: jax.Array) -> Totals:
    traced, shapes = microbatches.traced_once(function)
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.fori_loop(
        0, count, lambda i, sums: jax.tree.map(jnp.add, sums, traced(i)), zeros
    )

"""Tokens are sorted by their experts, so that each expert multiplies only its own. None is dropped.

An expert's rows are padded to whole tiles. A TPU has a product for ragged groups, and needs no
tiles. Elsewhere XLA would multiply every row by every expert, so a GPU takes all tiles in one
batched product, and a CPU loops over those that are used.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.ops import linear

# Up to so many tokens, a GPU multiplies them all by a weight in the time that it takes to read it.
_FEW_TOKENS = 128


class Groups(NamedTuple):
    """M tokens choose K of E experts each, and the choices lie in Y rows, which are X tiles."""

    # A choice that is not computed has the row Y, and a row of padding the choice M K.
    row_MK: jax.Array
    choice_Y: jax.Array
    tiles_E: jax.Array
    expert_X: jax.Array

    @classmethod
    def of(cls, expert_MK: jax.Array, experts: int) -> "Groups":
        """The expert `experts` stands for none."""
        (tokens, _), choices = expert_MK.shape, expert_MK.size
        tile = _tile(tokens, choices, experts)
        count_E = jnp.bincount(expert_MK.ravel(), length=experts)
        if _is_dense(tokens, choices, experts):
            tiles, tiles_E = experts, jnp.ones_like(count_E)
        else:
            tiles = (choices + min(choices, experts) * (tile - 1)) // tile
            tiles_E = -(-count_E // tile)
        expert_J, choice_J = jax.lax.sort_key_val(expert_MK.ravel(), jnp.arange(choices))
        end_E = jnp.cumsum(tiles_E)
        shift_E = (end_E - tiles_E) * tile - (jnp.cumsum(count_E) - count_E)
        row_J = jnp.where(expert_J < experts, jnp.arange(choices) + shift_E[expert_J], tiles * tile)
        return cls(
            jnp.zeros(choices, jnp.int32).at[choice_J].set(row_J).reshape(expert_MK.shape),
            jnp.full(tiles * tile, choices).at[row_J].set(choice_J, mode="drop"),
            tiles_E,
            jnp.searchsorted(end_E[:-1], jnp.arange(tiles), side="right", method="compare_all"),
        )

    def spread(self, x_MD: jax.Array) -> jax.Array:
        """Gives each row its token."""
        return _take(x_MD, self.choice_Y // self.row_MK.shape[1], self.row_MK)

    def of_choices(self, x_MK: jax.Array) -> jax.Array:
        """Gives each row its choice's number, [Y, 1]."""
        return _take(x_MK.reshape(-1, 1), self.choice_Y, self.row_MK.reshape(-1, 1))

    def collect(self, x_YD: jax.Array) -> jax.Array:
        """Gives each choice its row, [M, K, D]."""
        taken = _take(x_YD, self.row_MK.ravel(), self.choice_Y[:, None])
        return taken.reshape(*self.row_MK.shape, -1)

    def product(self, x_YD: jax.Array, weight_EOD: jax.Array) -> jax.Array:
        """Multiplies each row by its expert's transposed weight."""
        experts = len(weight_EOD)
        if sharding.platform() == "tpu":
            is_used_Y1 = self.choice_Y[:, None] < self.row_MK.size
            # The kernel need not write the rows past the last group, in either direction.
            own_YD = jnp.where(is_used_Y1, x_YD, 0)
            return jnp.where(
                is_used_Y1, jax.lax.ragged_dot(own_YD, weight_EOD.swapaxes(1, 2), self.tiles_E), 0
            )
        x_XTD = x_YD.reshape(len(self.expert_X), -1, x_YD.shape[1])
        if sharding.platform() == "cpu":
            result_XTO = _tile_by_tile(x_XTD, weight_EOD, self.expert_X, self.tiles_E.sum())
        else:
            is_dense = _is_dense(len(self.row_MK), self.row_MK.size, experts)
            weight_XOD = weight_EOD if is_dense else _repeated(weight_EOD, self.expert_X, experts)
            result_XTO = jnp.einsum("xtd,xod->xto", x_XTD, weight_XOD)
        return jax.lax.collapse(result_XTO, 0, 2)


def _is_dense(tokens: int, choices: int, experts: int) -> bool:
    """Says whether every expert gets one tile with room for all tokens, so that none is copied."""
    return sharding.platform() == "gpu" and tokens <= _FEW_TOKENS and 3 * choices >= experts


def _tile(tokens: int, choices: int, experts: int) -> int:
    if sharding.platform() == "tpu":
        return 1
    if _is_dense(tokens, choices, experts):
        return tokens
    # Each tile reads a weight, and each expert pads half a tile on average.
    usual = choices // experts // (2 if sharding.platform() == "cpu" else 1)
    return min(max(usual + -usual % 8, 8), tokens)


def _get(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _take(x_MD: jax.Array, index_Y: jax.Array, takers_MK: jax.Array) -> jax.Array:
    """Its gradient is a gather too. A scatter would add in another order each time on a GPU."""
    return _get(x_MD, index_Y)


_take.defvjp(
    lambda x_MD, index_Y, takers_MK: (_get(x_MD, index_Y), takers_MK),
    lambda takers_MK, cotangent_YD: (_get(cotangent_YD, takers_MK).sum(1), None, None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _repeated(weight_EOD: jax.Array, expert_X: jax.Array, experts: int) -> jax.Array:
    """Its gradient is a product, which adds in float32 and in a fixed order."""
    return weight_EOD[expert_X]


def _summed(experts: int, expert_X: jax.Array, cotangent_XOD: jax.Array) -> tuple[jax.Array, None]:
    owns_XE = jax.nn.one_hot(expert_X, experts, dtype=cotangent_XOD.dtype)
    return jnp.einsum("xe,xod->eod", owns_XE, cotangent_XOD), None


_repeated.defvjp(lambda weight_EOD, expert_X, _: (weight_EOD[expert_X], expert_X), _summed)


@jax.custom_vjp
def _tile_by_tile(
    x_XTD: jax.Array, weight_EOD: jax.Array, expert_X: jax.Array, used: jax.Array
) -> jax.Array:
    def add(tile: jax.Array, result_XTO: jax.Array) -> jax.Array:
        own_TO = linear.project(x_XTD[tile], weight_EOD[expert_X[tile]], x_XTD.dtype)
        return result_XTO.at[tile].set(own_TO)

    zeros_XTO = jnp.zeros((*x_XTD.shape[:2], weight_EOD.shape[1]), x_XTD.dtype)
    return jax.lax.fori_loop(0, used, add, zeros_XTO)


def _backward(
    kept: tuple[jax.Array, ...], cotangent_XTO: jax.Array
) -> tuple[jax.Array | None, ...]:
    x_XTD, weight_EOD, expert_X, used = kept

    def to_inputs(tile: jax.Array, sum_XTD: jax.Array) -> jax.Array:
        return sum_XTD.at[tile].set(cotangent_XTO[tile] @ weight_EOD[expert_X[tile]])

    def to_weights(tile: jax.Array, sum_EOD: jax.Array) -> jax.Array:
        expert = expert_X[tile]
        total_OD = sum_EOD[expert] + cotangent_XTO[tile].T @ x_XTD[tile]
        return jax.lax.dynamic_update_index_in_dim(sum_EOD, total_OD, expert, 0)

    # In two loops, so that a frozen weight's is dropped.
    return (
        jax.lax.fori_loop(0, used, to_inputs, jnp.zeros_like(x_XTD)),
        jax.lax.fori_loop(0, used, to_weights, jnp.zeros_like(weight_EOD)),
        None,
        None,
    )


_tile_by_tile.defvjp(lambda *arrays: (_tile_by_tile(*arrays), arrays), _backward)

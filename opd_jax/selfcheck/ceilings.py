"""A device's own limits are measured, for the later timings to be shares of."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.planning import chips
from opd_jax.selfcheck.results import Check, Result, Skipped, per_turn

# Of its maker's figure. A sound device reaches well over half.
_LEAST_SHARE = 0.4
# Work is unrolled so many times, since a GPU waits for its host at each test of a loop.
_UNROLLED = 8


class Rate(NamedTuple):
    per_second: float
    is_right: bool


def checks(tiny: bool) -> list[Check]:
    return [
        Check("ceilings/copy", functools.partial(_copy, tiny), seconds=45),
        Check("ceilings/product", functools.partial(_product, tiny), seconds=45),
        Check("ceilings/all_reduce", _all_reduce, seconds=90),
    ]


@functools.cache
def bandwidth(tiny: bool) -> Rate:
    """Counts the bytes that are read and those that are written."""
    size, turns = 2**22 if tiny else 2**28, 33

    @jax.jit
    def loop(turns: int) -> jax.Array:
        def add(turn: jax.Array, array: jax.Array) -> jax.Array:
            return array + turn

        array = jax.lax.fori_loop(0, turns, add, jnp.arange(size, dtype=jnp.int32))
        return (array == jnp.arange(size) + turns * (turns - 1) // 2).all()

    is_right, seconds = per_turn(loop, turns)
    return Rate(2 * 4 * size / seconds, bool(is_right))


@functools.cache
def flops(tiny: bool) -> Rate:
    """Multiplies in bfloat16. Random entries draw the power that real ones do."""
    size = 512 if tiny else 8192
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), jnp.bfloat16)

    @jax.jit
    def loop(left: jax.Array, right: jax.Array, turns: int) -> tuple[jax.Array, jax.Array]:
        def multiply(
            _: jax.Array, last: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            return last[1][0], last[1] @ right

        before, after = jax.lax.fori_loop(0, turns, multiply, (left[0], left))
        return before, after[0]

    right = right * size**-0.5
    rows, seconds = per_turn(functools.partial(loop, left, right), 17)
    before, after, matrix = (np.asarray(x).astype(np.float32) for x in (*rows, right))
    is_right = np.linalg.norm(before @ matrix - after) < 0.02 * np.linalg.norm(after)
    return Rate(2 * size**3 / seconds, bool(is_right))


def _copy(tiny: bool, result: Result) -> None:
    rate, chip = bandwidth(tiny), _known(tiny)
    result.record(gb_per_second=rate.per_second / 1e9)
    _hold(rate, chip and chip.memory_bytes_per_second, result)


def _product(tiny: bool, result: Result) -> None:
    rate, chip = flops(tiny), _known(tiny)
    result.record(tflop_per_second=rate.per_second / 1e12)
    _hold(rate, chip and chip.flops, result)


def _known(tiny: bool) -> chips.Chip | None:
    """Tiny shapes reach no ceiling."""
    return None if tiny else chips.KNOWN.get(jax.devices()[0].device_kind)


def _hold(rate: Rate, makers: float | None, result: Result) -> None:
    result.require(rate.is_right, "The result is wrong.")
    if makers:
        result.record(share_of_makers=(share := rate.per_second / makers))
        result.require(share >= _LEAST_SHARE, "The device is throttled, or something else uses it.")


def _all_reduce(result: Result) -> None:
    """Sums as much as a token's layer does under tensor parallelism, over all devices."""
    if (count := jax.device_count()) == 1:
        raise Skipped("There is one device.")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("all",))

    @jax.jit
    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    def loop(turns: jax.Array) -> jax.Array:
        def average(turn: jax.Array, array: jax.Array) -> jax.Array:
            for _ in range(_UNROLLED):
                array = jax.lax.pmean(array, "all")
            return array

        own = jnp.full((16, 3584), jax.lax.axis_index("all"), jnp.float32)
        return jax.lax.fori_loop(0, turns, average, own)

    means, seconds = per_turn(loop, 17)
    result.record(microseconds=1e6 * seconds / _UNROLLED)
    result.require(np.allclose(means, (count - 1) / 2, rtol=1e-3), "The sum is wrong.")

"""Each attention kernel is compared with NumPy in float64, on the cases that break kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.ops import attention, backends, cudnn, live_attention
from opd_jax.selfcheck.results import Check, Result, Skipped

# Of the worst vector, relative to its length and the typical one. Rounding gives about 0.01.
_MOST_ERROR = 0.06
# It fills what a kernel must not read.
_GARBAGE = 50.0
# Its square is added to every score of a row, or taken from it, which changes no softmax.
_LARGE = 32.0


class Shape(NamedTuple):
    prefix: int
    length: int
    heads: int = 14
    kv_heads: int = 2
    width: int = 128


def checks(tiny: bool) -> list[Check]:
    by_kind = {"sequence": _sequences, "decode": _decoding}
    names = {"sequence": ("plain", "splash", "cudnn"), "decode": ("plain", "paged", "live")}
    return [
        Check(f"attention/{kind}/{kernel}", functools.partial(run, kernel, tiny))
        for kind, run in by_kind.items()
        for kernel in names[kind]
    ]


def _require_served(kernel: str) -> None:
    platform = jax.default_backend()
    if kernel == "cudnn" and backends.for_sequences(jnp.dtype(jnp.bfloat16), 128) != "cudnn":
        raise Skipped("It needs an NVIDIA GPU, Ampere or later.")
    if kernel in ("splash", "paged") and platform == "gpu":
        raise Skipped("It is a TPU's.")
    if kernel == "live" and platform != "cpu":
        raise Skipped("It is a CPU's.")


def _sequences(kernel: str, tiny: bool, result: Result) -> None:
    """Runs forward and backward, in rows whose prefix is empty, partly filled and full."""
    _require_served(kernel)
    with_prefix = Shape(37, 131, heads=7, kv_heads=1) if tiny else Shape(203, 1101)
    cases = {"prefixes": with_prefix, "large_scores": with_prefix}
    # 192 is 64 past a multiple of 128.
    cases["no_prefix"] = Shape(0, 192, heads=6, kv_heads=2, width=64)
    attend = _sequence_kernel(kernel)

    @jax.jit
    def both_ways(arrays: tuple[jax.Array, ...], starts_B: jax.Array, upstream: jax.Array) -> Any:
        mixed, backward = jax.vjp(lambda *own: attend(*own, starts_B), *arrays)
        return mixed, *backward(upstream)

    for name, shape in cases.items():
        starts_B = np.array([0, shape.prefix // 3, shape.prefix], np.int32)
        index_S = np.arange(shape.prefix + shape.length)
        is_real_BS = (index_S < starts_B[:, None]) | (index_S >= shape.prefix)
        is_past_TS = index_S <= index_S[shape.prefix :, None]
        arrays = _arrays(shape, is_real_BS, is_large=name == "large_scores")
        if kernel == "cudnn" and not cudnn.accepts(*arrays[:2]):
            result.require(False, f"cuDNN refuses {name}, so a run would be right but slow.")
            continue
        upstream = np.random.default_rng(1).normal(size=arrays[0].shape).astype(jnp.bfloat16)
        actual = both_ways(arrays, starts_B, upstream)
        expected = _exact(*arrays, is_real_BS[:, None] & is_past_TS, upstream)
        errors = [*map(_error, actual, expected)]
        result.at_most(_MOST_ERROR, **{name: errors[0], f"{name}_gradient": np.max(errors[1:])})


def _sequence_kernel(name: str) -> Callable[..., jax.Array]:
    if name == "splash":
        from opd_jax.ops import splash

        return splash.attend
    return cudnn.attend if name == "cudnn" else attention.in_blocks


def _decoding(kernel: str, tiny: bool, result: Result) -> None:
    """Has idle slots, which are at position 0, beside slots at the edges of pages and the cache."""
    _require_served(kernel)
    # The paged kernel has other pages in a long cache.
    lengths = {"short": 512} if tiny else {"short": 768, "long": 5120}
    cases = lengths | {"large_scores": lengths["short"], "int8": lengths["short"]}
    attend = jax.jit({"plain": _plain, "paged": _paged, "live": live_attention.attend}[kernel])
    for name, length in cases.items():
        positions_B = np.array([0, 1, 255, 256, 0, length // 2 + 77, length - 1, 0], np.int32)
        is_real_BS = np.arange(length) <= positions_B[:, None]
        queries, keys, values = _arrays(Shape(length - 1, 1), is_real_BS, name == "large_scores")
        if name == "int8":
            keys, values = (
                (16 * x.astype(int)).clip(-127, 127).astype(np.int8) for x in (keys, values)
            )
            queries = (queries / 16).astype(jnp.bfloat16)
        expected = _exact(queries, keys, values, is_real_BS[:, None], np.zeros(queries.shape))[0]
        error = _error(attend(queries, keys, values, positions_B), expected)
        result.at_most(_MOST_ERROR, **{name: error})


def _plain(queries: jax.Array, keys: jax.Array, values: jax.Array, positions_B: jax.Array) -> Any:
    visible_BTS = jnp.arange(keys.shape[2]) <= positions_B[:, None, None]
    keys, values = keys.astype(queries.dtype), values.astype(queries.dtype)
    return attention.attend(queries, keys, values, visible_BTS)


def _paged(queries: jax.Array, keys: jax.Array, values: jax.Array, positions_B: jax.Array) -> Any:
    """Uses the second of two layers, and leaves each slot's last token for the kernel to store."""
    from opd_jax.ops import paged_cache

    last = jnp.arange(len(positions_B)), slice(None), positions_B

    def stored(x_BNSH: jax.Array) -> jax.Array:
        layers = jnp.full_like(x_BNSH, _GARBAGE), x_BNSH.at[last].set(int(_GARBAGE))
        return jnp.stack(layers).transpose(2, 0, 1, 3, 4)

    cache, new = (stored(keys), stored(values)), (keys[last], values[last])
    mixed_BQH, _ = paged_cache.write_and_attend(
        cache, new, queries[:, 0], jnp.int32(1), positions_B
    )
    return mixed_BQH[:, None]


def _arrays(shape: Shape, is_real_BS: np.ndarray, is_large: bool) -> tuple[Any, Any, Any]:
    """Returns queries, keys and values in bfloat16, whose scores have a deviation of 2."""
    random, (rows, keys_length) = np.random.default_rng(0), is_real_BS.shape
    queries = random.normal(0, 2 / shape.width**0.5, (rows, shape.length, shape.heads, shape.width))
    keys, values = (
        np.where(is_real_BS[:, None, :, None], x_BNSH, _GARBAGE)
        for x_BNSH in random.normal(size=(2, rows, shape.kv_heads, keys_length, shape.width))
    )
    if is_large:
        queries[..., 0] = _LARGE
        keys[..., 0] = _LARGE * (-1) ** np.arange(rows)[:, None, None]
    return jax.tree.map(lambda array: array.astype(jnp.bfloat16), (queries, keys, values))


def _exact(
    queries: Any, keys: Any, values: Any, visible_BTS: np.ndarray, upstream: np.ndarray
) -> list[np.ndarray]:
    """Returns the output, and the gradients of the queries, the keys and the values."""
    queries, keys, values, upstream = (x.astype(float) for x in (queries, keys, values, upstream))
    mixed, to_queries, to_keys, to_values = map(np.zeros_like, (queries, queries, keys, values))
    for row, head in np.ndindex(len(queries), queries.shape[2]):
        own, shared = (row, slice(None), head), (row, head * keys.shape[1] // queries.shape[2])
        scores_TS = np.where(visible_BTS[row], queries[own] @ keys[shared].T, -np.inf)
        weights_TS = np.exp(scores_TS - scores_TS.max(1, keepdims=True))
        weights_TS /= weights_TS.sum(1, keepdims=True)
        mixed[own] = weights_TS @ values[shared]
        to_weights_TS = upstream[own] @ values[shared].T
        to_scores_TS = weights_TS * (to_weights_TS - (weights_TS * to_weights_TS).sum(1)[:, None])
        to_queries[own] = to_scores_TS @ keys[shared]
        to_keys[shared] += to_scores_TS.T @ queries[own]
        to_values[shared] += weights_TS.T @ upstream[own]
    return [mixed, to_queries, to_keys, to_values]


def _error(actual: jax.Array, expected: np.ndarray) -> float:
    differences = np.asarray(actual).astype(float) - expected
    if not np.isfinite(differences).all():
        return np.nan
    # With large scores, the first channel's gradient is rounding error times `_LARGE`.
    errors, sizes = (np.linalg.norm(x[..., 1:], axis=-1) for x in (differences, expected))
    return (errors / (sizes + np.sqrt(np.mean(sizes**2)))).max()

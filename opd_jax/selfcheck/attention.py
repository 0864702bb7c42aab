"""Each attention kernel is compared with NumPy in float64, on the cases that break kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.ops import attention, backends, cudnn, paged
from opd_jax.selfcheck.results import Check, Result, Skipped
from opd_jax.types import Window

# Of the worst vector, relative to its length and the typical one. Rounding gives about 0.01.
_MOST_ERROR = 0.06
# It fills what a kernel must not read.
_GARBAGE = 50.0
# Its square is added to every score of a row, or taken from it, which changes no softmax.
_LARGE = 32.0


class Shape(NamedTuple):
    length: int
    heads: int = 14
    kv_heads: int = 2
    width: int = 128


def checks(tiny: bool) -> list[Check]:
    by_kind = {"sequence": _sequences, "decode": _decoding}
    names = {"sequence": ("plain", "splash", "cudnn"), "decode": ("plain", "tpu", "cudnn")}
    return [
        Check(f"attention/{kind}/{kernel}", functools.partial(run, kernel, tiny))
        for kind, run in by_kind.items()
        for kernel in names[kind]
    ]


def _require_served(kernel: str) -> None:
    platform = jax.default_backend()
    if kernel == "cudnn" and backends.for_sequences(jnp.dtype(jnp.bfloat16), 128) != "cudnn":
        raise Skipped("It needs an NVIDIA GPU, Ampere or later.")
    if kernel in ("splash", "tpu") and platform == "gpu":
        raise Skipped("It is a TPU's.")


def _sequences(kernel: str, tiny: bool, result: Result) -> None:
    """Runs forward and backward, in packs with shared prompts, single rows and padding."""
    _require_served(kernel)
    pack = Shape(200, heads=7, kv_heads=1) if tiny else Shape(2504)
    # 192 is 64 past a multiple of 128.
    cases = {
        "packs": pack,
        "large_scores": pack,
        "window": pack,
        "prompts": Shape(192, heads=6, kv_heads=2, width=64),
    }
    attend = _sequence_kernel(kernel)

    @jax.jit
    def both_ways(arrays: tuple[jax.Array, ...], mask: Any, upstream: jax.Array) -> Any:
        mixed, backward = jax.vjp(lambda *own: attend(*own, *mask), *arrays)
        return mixed, *backward(upstream)

    for name, shape in cases.items():
        index_S = np.arange(shape.length)
        last_BS = None if name == "prompts" else _packs(shape.length)
        visible_BTS = np.tile(index_S <= index_S[:, None], (2, 1, 1))
        if last_BS is not None:
            visible_BTS &= index_S[:, None] <= last_BS[:, None]
        positions_BS = visible_BTS.sum(-1, np.int32) - 1
        window = (
            Window(positions_BS, positions_BS + shape.length // 5) if name == "window" else None
        )
        if window:
            visible_BTS &= positions_BS[..., None] <= window.reach_BS[:, None]
        arrays = _arrays(shape, np.ones((2, shape.length), bool), is_large=name == "large_scores")
        if kernel == "cudnn" and not cudnn.accepts(cudnn.gradient, *arrays, last_BS, window):
            result.require(False, f"cuDNN refuses {name}, so a run would be right but slow.")
            continue
        upstream = np.random.default_rng(1).normal(size=arrays[0].shape).astype(jnp.bfloat16)
        errors = [
            *map(
                _error,
                both_ways(arrays, (last_BS, window), upstream),
                _exact(*arrays, visible_BTS, upstream),
            )
        ]
        result.at_most(_MOST_ERROR, **{name: errors[0], f"{name}_gradient": np.max(errors[1:])})


def _packs(length: int) -> Any:
    """Returns the masks of a pack with one prompt, and of one with two prompts and padding."""
    last_BS = np.tile(np.arange(length, dtype=np.int32), (2, 1))
    # In hundredths of the length: where each prompt or response begins and ends, and who sees it.
    parts = [
        [(0, 9, 100), (9, 10, 10), (10, 87, 87), (87, 100, 100)],
        [(0, 35, 52), (35, 41, 41), (41, 52, 52), (52, 55, 90), (55, 90, 90)],
    ]
    for last_S, own in zip(last_BS, parts, strict=True):
        for start, stop, seen_until in np.array(own) * length // 100:
            last_S[start:stop] = seen_until - 1
    return last_BS


def _sequence_kernel(name: str) -> Callable[..., jax.Array]:
    if name == "splash":
        from opd_jax.ops import splash

        return splash.attend
    return cudnn.attend if name == "cudnn" else attention.plain


def _decoding(kernel: str, tiny: bool, result: Result) -> None:
    """Has idle slots beside slots at the edges of pages and of the cache, in shuffled pages."""
    _require_served(kernel)
    # A long cache has larger pages.
    lengths = {"short": 512} if tiny else {"short": 768, "long": 5120}
    cases = (
        lengths
        | {"large_scores": lengths["short"]}
        | ({} if kernel == "cudnn" else {"int8": lengths["short"]})
    )
    for name, length in cases.items():
        # Only a short slot shows one missing key, which among hundreds is as small as rounding.
        lengths_B = np.array([0, 1, 2, 256, 257, 0, length // 2 + 77, length, 0], np.int32)
        is_real_BS, is_busy_B = np.arange(length) < lengths_B[:, None], lengths_B > 0
        queries, keys, values = _arrays(Shape(1), is_real_BS, name == "large_scores")
        if name == "int8":
            keys, values = (
                (16 * x.astype(int)).clip(-127, 127).astype(np.int8) for x in (keys, values)
            )
            queries = (queries / 16).astype(jnp.bfloat16)
        page = backends.SIZES["tpu" if kernel == "tpu" else jax.default_backend()].page(length)
        stored, new, pages_BJ = _in_pages(keys, values, lengths_B, page)
        table = jax.device_get(paged.table(kernel, stored[0], pages_BJ, jnp.asarray(lengths_B)))
        by_page = queries[table.slot_X, 0].reshape(len(stored[0]), keys.shape[1], -1, keys.shape[3])
        if kernel == "cudnn" and not cudnn.accepts(
            cudnn.attend_pages, by_page, *stored, table.page_X, table.filled_X
        ):
            result.require(False, f"cuDNN refuses {name}, so a run would be right but slow.")
            continue
        attend = jax.jit(paged.write_and_attend)
        mixed_BQH = np.asarray(attend(stored, new, queries[:, 0], table)[0])
        busy = [x[is_busy_B] for x in (queries, keys, values, is_real_BS[:, None])]
        error = _error(mixed_BQH[is_busy_B, None], _exact(*busy, np.zeros(busy[0].shape))[0])  # type: ignore[call-arg]
        result.at_most(_MOST_ERROR, **{name: error})
        result.require(not mixed_BQH[~is_busy_B].any(), f"With {name}, an idle slot is not zero.")


def _in_pages(keys: Any, values: Any, lengths_B: np.ndarray, page: int) -> tuple[Any, Any, Any]:
    """Leaves each slot's last token for the kernel to store."""
    slots, kv_heads, length, width = keys.shape
    last = np.arange(slots), slice(None), lengths_B - 1
    source_X = np.random.default_rng(0).permutation(slots * length // page).astype(np.int32)

    def stored(x_BNSH: np.ndarray) -> np.ndarray:
        x_BNSH = x_BNSH.copy()
        x_BNSH[last] = _GARBAGE
        by_page = x_BNSH.reshape(slots, kv_heads, -1, page, width).swapaxes(1, 2)
        return by_page.reshape(-1, kv_heads, page, width)[source_X]

    pages_BJ = jnp.asarray(np.argsort(source_X).reshape(slots, -1))
    return (stored(keys), stored(values)), (keys[last], values[last]), pages_BJ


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


def _error(actual: Any, expected: np.ndarray) -> float:
    differences = np.asarray(actual).astype(float) - expected
    if not np.isfinite(differences).all():
        return np.nan
    # With large scores, the first channel's gradient is rounding error times `_LARGE`.
    errors, sizes = (np.linalg.norm(x[..., 1:], axis=-1) for x in (differences, expected))
    return (errors / (sizes + np.sqrt(np.mean(sizes**2)))).max()

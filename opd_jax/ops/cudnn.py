"""This is `attention.attend_causally` on one NVIDIA GPU, and the test of whether cuDNN takes it."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.errors import first_line
from opd_jax.ops import chunks

_log = logging.getLogger(__name__)

# NaN gradients are reported on an H100 at lengths that are only multiples of 64.
_LENGTH_STEP = 128


def attend(
    queries_BTQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    prefix_lengths_B: jax.Array,
    *,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """cuDNN's only mask of linear size is the plain causal one.

    So each row's own positions move up against its prefix, over the padding.
    """
    length = queries_BTQH.shape[1]
    offset = keys_BNSH.shape[2] - length

    def close_up(array_SNH: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array_SNH, array_SNH[offset:], start, axis=0)

    def own_part(array_SQH: jax.Array, start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array_SQH, start, length)

    queries_BSQH = jnp.pad(queries_BTQH, [(0, 0), (offset, 0), (0, 0), (0, 0)])
    arrays = [queries_BSQH, keys_BNSH.swapaxes(1, 2), values_BNSH.swapaxes(1, 2)]
    if offset:
        arrays = [jax.vmap(close_up)(array, prefix_lengths_B) for array in arrays]
    queries, keys, values = (chunks.padded(array, 1, _LENGTH_STEP) for array in arrays)
    mixed_BSQH = jax.nn.dot_product_attention(
        queries, keys, values, scale=1.0, is_causal=True, implementation=implementation
    )
    return jax.vmap(own_part)(mixed_BSQH, prefix_lengths_B)


def accepts(queries_BTQH: jax.Array, keys_BNSH: jax.Array) -> bool:
    """Tries these shapes alone, forward and backward, and warns if cuDNN refuses them.

    cuDNN gives its answer only when a program is compiled, and a refusal then would end the run.
    """
    rows, kv_heads, length, width = keys_BNSH.shape
    shape = rows, length + -length % _LENGTH_STEP, queries_BTQH.shape[2], kv_heads, width
    # Another thread is outside the trace and the mesh of the program that asks.
    with ThreadPoolExecutor(1) as thread:
        refusal = thread.submit(_refusal, *shape, compiles=sharding.is_at_hand()).result()
    if refusal:
        _warn_once(refusal)
    return not refusal


@functools.cache
def _refusal(rows: int, length: int, heads: int, kv_heads: int, width: int, compiles: bool) -> str:
    def total(*arrays: jax.Array) -> jax.Array:
        return attend(*arrays).sum()

    queries = jax.ShapeDtypeStruct((rows, length, heads, width), jnp.bfloat16)
    keys = jax.ShapeDtypeStruct((rows, kv_heads, length, width), jnp.bfloat16)
    starts = jax.ShapeDtypeStruct((rows,), jnp.int32)
    try:
        traced = jax.jit(jax.grad(total, (0, 1, 2))).trace(queries, keys, keys, starts)
        if compiles:
            traced.lower().compile()
    except (RuntimeError, ValueError) as error:
        return first_line(error)
    return ""


@functools.cache
def _warn_once(refusal: str) -> None:
    _log.warning(
        "cuDNN refused a shape (%s). Plain attention takes its place there, which is slower and "
        "computes the same. A newer nvidia-cudnn package may accept it.",
        refusal,
    )

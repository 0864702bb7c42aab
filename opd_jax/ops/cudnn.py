"""These are attention's kernels on one NVIDIA GPU, and the test of whether cuDNN takes a shape."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.errors import first_line
from opd_jax.ops import chunks
from opd_jax.types import Window

_log = logging.getLogger(__name__)

# NaN gradients are reported on an H100 at lengths that are only multiples of 64.
_LENGTH_STEP = 128
# So many queries take one call. Its mask is as wide as the sequence.
QUERY_BLOCK = 2048


def attend(
    queries_BSQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    last_BS: jax.Array | None,
    window: Window | None,
    *,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """This is `attention.attend`.

    cuDNN computes what a mask hides, and skips only what is past a length. So each block of
    queries gets the keys from the first that it sees, with a length that ends at its own.
    """
    kernel = functools.partial(
        jax.nn.dot_product_attention, scale=1.0, implementation=implementation
    )
    rows, length = queries_BSQH.shape[:2]
    steps = -(-length // _LENGTH_STEP)
    block = _LENGTH_STEP * (
        1 if last_BS is None else chunks.even_size(steps, QUERY_BLOCK // _LENGTH_STEP)
    )
    queries, keys, values = (
        chunks.padded(x, 1, block)
        for x in (queries_BSQH, keys_BNSH.swapaxes(1, 2), values_BNSH.swapaxes(1, 2))
    )
    if last_BS is None:
        return kernel(queries, keys, values, is_causal=True)[:, :length]
    index_S = jnp.arange(keys.shape[1])
    last_BS = jnp.maximum(chunks.padded(last_BS, 1, block), index_S)
    window = jax.tree.map(lambda x_BS: chunks.padded(x_BS, 1, block), window)

    @jax.checkpoint
    def of_block(queries_BCQH: jax.Array, query_BC: jax.Array) -> jax.Array:
        is_wanted_BS = last_BS >= query_BC[:, :1]
        if window:
            position_BC1 = jnp.take_along_axis(window.positions_BS, query_BC, 1)[..., None]
            is_wanted_BS &= window.reach_BS >= position_BC1.min(1)
        key_BS = jnp.argmax(is_wanted_BS, 1)[:, None] + index_S
        is_seen_BS = key_BS <= query_BC[:, -1:]
        # cuDNN need not write the gradients past a length, and this way none is read.
        taken_BS = jnp.where(is_seen_BS, key_BS, len(index_S))
        seen = jax.vmap(lambda x_S, taken_S: x_S.at[taken_S].get(mode="fill", fill_value=0))
        query_BC1 = query_BC[..., None]
        visible_BCS = (key_BS[:, None] <= query_BC1) & (
            query_BC1 <= seen(last_BS, taken_BS)[:, None]
        )
        if window:
            visible_BCS &= position_BC1 <= seen(window.reach_BS, taken_BS)[:, None]
        return kernel(
            queries_BCQH,
            seen(keys, taken_BS),
            seen(values, taken_BS),
            mask=visible_BCS[:, None],
            key_value_seq_lengths=is_seen_BS.sum(1, jnp.int32),
        )

    query_BS = jnp.broadcast_to(index_S, (rows, len(index_S)))
    return chunks.map_time(of_block, queries, query_BS, limit=block)[:, :length]


def gradient(*arrays: Any) -> Any:
    return jax.grad(lambda *own: attend(*own).sum(), (0, 1, 2))(*arrays)


def attend_pages(
    queries_XNGH: jax.Array,
    keys_XNCH: jax.Array,
    values_XNCH: jax.Array,
    page_X: jax.Array,
    filled_X: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns each visit's output and float32 normaliser, from the first positions of its page.

    Each key head of a visit is a row of its own, so a long response is spread over the whole GPU.
    The results of an empty visit are undefined.
    """
    # `jax.nn`'s wrapper would round the normalisers to bfloat16.
    from jax._src.cudnn import fused_attention_stablehlo as fused

    pages, kv_heads, group, width = queries_XNGH.shape
    lengths = filled_X.repeat(keys_XNCH.shape[1])
    queries, keys, values = (
        x.reshape(pages * kv_heads, -1, 1, width)
        for x in (chunks.padded(queries_XNGH, 2, 8), keys_XNCH, values_XNCH)
    )
    table = (page_X[:, None] * kv_heads + jnp.arange(kv_heads)).reshape(-1, 1, 1, 1)
    mixed, normalisers = fused.paged_attention(
        queries,
        keys,
        values,
        q_seqlen=jnp.where(lengths > 0, group, 0),
        kv_seqlen=lengths,
        page_table_k=table,
        page_table_v=table,
        mask_type=fused.MaskType.PADDING,
        return_residual=True,
    )
    mixed_XNGH = mixed.reshape(pages, kv_heads, -1, width)[:, :, :group]
    return mixed_XNGH, normalisers.reshape(pages, kv_heads, -1)[..., :group]


def accepts(function: Callable[..., Any], *arrays: Any) -> bool:
    """Tries `function` alone on these shapes, and warns if cuDNN refuses them.

    cuDNN gives its answer only when a program is compiled, and a refusal then would end the run.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    # Another thread is outside the trace and the mesh of the program that asks.
    with ThreadPoolExecutor(1) as thread:
        refusal = thread.submit(_refusal, function, shapes, sharding.is_at_hand()).result()
    if refusal:
        _warn_once(refusal)
    return not refusal


@functools.cache
def _refusal(function: Callable[..., Any], shapes: tuple[Any, ...], compiles: bool) -> str:
    try:
        traced = jax.jit(function).trace(*shapes)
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

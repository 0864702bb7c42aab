"""These are attention's kernels on one TPU: splash for sequences, and a paged one for decoding."""

import contextlib

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pallas_tpu
from jax.experimental.pallas.ops.tpu import splash_attention
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

from opd_jax import sharding
from opd_jax.ops import chunks
from opd_jax.types import Window

LANES = 128
# So many queries take one call. Its mask is as wide as the sequence.
_QUERIES_A_CALL = 2048
# These chips have two cores, which share the work only if a kernel asks for it.
_TWO_CORES = ("TPU v4", "TPU v5", "TPU v5p")


def block_size(length: int) -> int:
    """Returns the largest block that pads `length` by at most an eighth."""
    return next((size for size in (1024, 512, 256) if -length % size <= length / 8), LANES)


def attend(
    queries_BSQH: jax.Array,
    keys_BNSH: jax.Array,
    values_BNSH: jax.Array,
    last_BS: jax.Array | None,
    window: Window | None,
) -> jax.Array:
    """This is `attention.attend`. The kernel skips the blocks that the mask hides."""
    rows, length, heads, width = queries_BSQH.shape
    # A mask that is known only at run time takes on-chip memory too, and so do wide heads.
    block = min(block_size(length), 1024 if last_BS is None and width <= LANES else 512)
    # A block of scores this wide fits the on-chip memory of every generation.
    at_once = min(block, 512)
    sizes = splash_attention.BlockSizes(*(block, block, at_once) * 2, use_fused_bwd_kernel=True)
    keys_BNSH, values_BNSH = (chunks.padded(x, 2, block) for x in (keys_BNSH, values_BNSH))
    index_S = jnp.arange(keys_BNSH.shape[2])

    def by(
        mask: object, queries_CQH: jax.Array, keys_NSH: jax.Array, values_NSH: jax.Array
    ) -> jax.Array:
        kernel = splash_attention.make_splash_mha_single_device(
            mask, block_sizes=sizes, interpret=sharding.platform() != "tpu"
        )
        # JAX makes an array of this flag, and then branches on it to name a scope.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
        return kernel(queries_CQH.swapaxes(0, 1), keys_NSH, values_NSH).swapaxes(0, 1)

    if last_BS is None:
        causal = splash_attention.MultiHeadMask(
            [splash_attention.CausalMask((len(index_S),) * 2)] * heads
        )
        arrays = chunks.padded(queries_BSQH, 1, block), keys_BNSH, values_BNSH
        return jax.vmap(lambda *row: by(causal, *row))(*arrays)[:, :length]
    last_BS = jnp.maximum(chunks.padded(last_BS, 1, block), index_S)

    @jax.checkpoint
    def of_block(queries_BCQH: jax.Array, query_BC: jax.Array) -> jax.Array:
        visible_BCS = (index_S <= query_BC[..., None]) & (query_BC[..., None] <= last_BS[:, None])
        if window:
            position_BC = jnp.take_along_axis(window.positions_BS, query_BC, 1)
            visible_BCS &= (
                position_BC[..., None] <= chunks.padded(window.reach_BS, 1, block)[:, None]
            )
        arrays = visible_BCS[:, None], queries_BCQH, keys_BNSH, values_BNSH
        return jnp.stack([by(*(x[row] for x in arrays)) for row in range(rows)])

    call = block * min(_QUERIES_A_CALL // block, len(index_S) // block)
    # Queries of padding stand at position 0, and so see one key.
    queries, query_BS = (
        chunks.padded(x, 1, call)
        for x in (queries_BSQH, jnp.broadcast_to(index_S[:length], (rows, length)))
    )
    return chunks.map_time(of_block, queries, query_BS, limit=call)[:, :length]


def attend_pages(
    queries_BNGH: jax.Array,
    keys_XNCH: jax.Array,
    values_XNCH: jax.Array,
    table_BJ: jax.Array,
    lengths_B: jax.Array,
) -> jax.Array:
    """Attends over each slot's pages up to its length. The result of an idle slot is undefined."""
    slots, kv_heads, group, width = queries_BNGH.shape
    device = jax.sharding.get_abstract_mesh().abstract_device
    has_two_cores = device and device.device_kind in _TWO_CORES and slots * kv_heads % 2 == 0
    # To the kernel, each key head of a slot is a sequence with pages of its own.
    table_BNJ = table_BJ[:, None] * kv_heads + jnp.arange(kv_heads)[:, None]
    is_tpu = sharding.platform() == "tpu"
    with contextlib.nullcontext() if is_tpu else pallas_tpu.force_tpu_interpret_mode(True):  # type: ignore[arg-type]
        mixed = paged_attention(
            queries_BNGH.astype(jnp.float32).reshape(-1, group, width),
            *(x.reshape(1, -1, *x.shape[2:]) for x in (keys_XNCH, values_XNCH)),
            lengths_B.repeat(kv_heads),
            table_BNJ.reshape(slots * kv_heads, -1),
            pages_per_compute_block=1,
            megacore_mode="batch" if has_two_cores else None,
        )
    return mixed.reshape(queries_BNGH.shape)

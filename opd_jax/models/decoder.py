"""One decoder for the Llama, Qwen2 and Qwen3 families. It returns hidden states, never logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opd_jax import sharding
from opd_jax.models.architecture import Architecture
from opd_jax.models.layers import Layer, Linear, RMSNorm
from opd_jax.ops import attention, chunks
from opd_jax.types import Packed, Prompts

KEPT = "kept"
# Without rematerialisation, a layer still keeps only what is costly to compute again.
_KEEP_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(attention.OUTPUT_NAME, KEPT),
)


class KVCache(NamedTuple):
    """The keys and the values are [..., rows, N, S, H] each."""

    keys: jax.Array
    values: jax.Array


class Decoder(nnx.Module):
    """A pytree of weights with the layers stacked. It starts abstract: shapes and no values."""

    def __init__(self, architecture: Architecture) -> None:
        def declare(shape: tuple[int, ...], axes: sharding.Axes) -> nnx.Param:
            return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes)

        def declare_stacked(shape: tuple[int, ...], axes: sharding.Axes) -> nnx.Param:
            return declare((architecture.layers, *shape), (None, *axes))

        table = (architecture.vocabulary, architecture.width), ("vocabulary", "width")
        self.architecture = architecture
        self.embed_tokens = Linear(declare, *table)
        self.layers = Layer(declare_stacked, architecture)
        self.norm = RMSNorm(declare, architecture.width, architecture.norm_epsilon)
        self.lm_head = None if architecture.tied_head else Linear(declare, *table)

    @property
    def head_weight_VD(self) -> jax.Array:
        return (self.lm_head or self.embed_tokens).weight[...]

    def __call__(self, packed: Packed, dtype: jnp.dtype, remat: bool = False) -> jax.Array:
        """Returns the hidden states of whole packs, [B, S, D]."""
        return self.norm(
            self._run(packed.ids_BS, packed.positions_BS, packed.last_BS, dtype, remat)[0]
        )

    def prefill(self, prompts: Prompts, dtype: jnp.dtype) -> KVCache:
        """Returns the prompts' keys and values, [L, P, N, S, H], for decoding to continue from."""
        # Up to a prompt for every shard. Otherwise each would compute them all.
        ids_PS = chunks.padded(prompts.ids_PS, 0, sharding.row_shards())
        return self._run(ids_PS, jnp.arange(ids_PS.shape[1])[None], None, dtype, remat=False)[1]

    def keys_and_values(self, packed: Packed, dtype: jnp.dtype) -> KVCache:
        """Returns those of whole packs, [L, B, N, S, H]."""
        return self._run(packed.ids_BS, packed.positions_BS, packed.last_BS, dtype, remat=False)[1]

    def _run(
        self,
        ids_BT: jax.Array,
        positions_BT: jax.Array,
        last_BT: jax.Array | None,
        dtype: jnp.dtype,
        remat: bool,
    ) -> tuple[jax.Array, KVCache]:
        angles = self.architecture.rope.angles(positions_BT)

        def attend(
            queries: jax.Array, keys: jax.Array, values: jax.Array
        ) -> tuple[jax.Array, KVCache]:
            own = KVCache(
                *(sharding.constrain(x_BNTH, "rows", "heads") for x_BNTH in (keys, values))
            )
            return attention.attend(queries, *own, last_BT), own

        def run_layer(
            hidden_BTD: jax.Array, part: tuple[jax.Array, list[Any]]
        ) -> tuple[jax.Array, KVCache]:
            index, sliced = part
            own = [
                _slice_of(x, index) if one is None else one
                for x, one in zip(leaves, sliced, strict=True)
            ]
            return jax.tree.unflatten(structure, own)(hidden_BTD, angles, attend)

        leaves, structure = jax.tree.flatten(self.layers)
        hidden_BTD = self.embed_tokens.weight[...][ids_BT].astype(dtype)
        return jax.lax.scan(
            jax.checkpoint(run_layer, prevent_cse=False, policy=None if remat else _KEEP_PRODUCTS),
            sharding.constrain(hidden_BTD, "rows"),
            (jnp.arange(self.architecture.layers), [None if _widens(x) else x for x in leaves]),
        )


def _widens(stacked: jax.Array) -> bool:
    """To slice a frozen model's 16-bit weights, a CPU would widen all layers to float32."""
    return stacked.dtype.itemsize == 2 and sharding.platform() == "cpu"


def _slice_of(stacked: jax.Array, index: jax.Array) -> jax.Array:
    """Slices it as integers. Without the barrier, a whole copy would be made outside the loop."""
    stacked, index = jax.lax.optimization_barrier((stacked, index))
    return stacked.view(jnp.uint16)[index].view(stacked.dtype)

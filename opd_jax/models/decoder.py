"""One decoder for the Llama, Qwen2 and Qwen3 families. It returns hidden states, never logits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opd_jax import sharding
from opd_jax.models.architecture import Architecture
from opd_jax.models.layers import Layer, Linear, RMSNorm
from opd_jax.ops import attention
from opd_jax.types import Prompts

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


class Prefix(NamedTuple):
    """Prompts after the model has read all but their last token.

    That token opens each response's own sequence, so position t of every response, the first
    included, is computed the same way: from the tokens before t.
    """

    cache_LP: KVCache
    lengths_P: jax.Array
    last_ids_P: jax.Array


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

    def prefill(self, prompts: Prompts, dtype: jnp.dtype, remat: bool = False) -> Prefix:
        """Computes each prompt once, for all the responses that will continue it."""
        # Up to a prompt for every shard. Otherwise each would compute them all.
        if spare := -len(prompts.lengths_P) % sharding.row_shards():
            prompts = Prompts(
                jnp.pad(prompts.ids_PS, [(0, spare), (0, 0)]),
                jnp.pad(prompts.lengths_P, (0, spare)),
            )
        _, cache_LP = self._run(prompts.ids_PS, None, None, dtype, remat)
        lengths_P = (prompts.lengths_P - 1).clip(0)  # A prompt of padding is empty.
        last_ids_P = jnp.take_along_axis(prompts.ids_PS, lengths_P[:, None], axis=1)[:, 0]
        return Prefix(cache_LP, lengths_P, last_ids_P)

    def extend(
        self,
        prefix: Prefix,
        prompt_B: jax.Array | None,
        ids_BT: jax.Array,
        dtype: jnp.dtype,
        remat: bool = False,
    ) -> jax.Array:
        """Returns the hidden states that predict `ids_BT`.

        Row b continues prompt `prompt_B[b]`, or with None prompt b.
        """
        first_B = sharding.take_rows(prefix.last_ids_P, prompt_B)
        inputs_BT = jnp.concatenate([first_B[:, None], ids_BT[:, :-1]], axis=1)
        return self.norm(self._run(inputs_BT, prefix, prompt_B, dtype, remat)[0])

    def _run(
        self,
        ids_BT: jax.Array,
        prefix: Prefix | None,
        prompt_B: jax.Array | None,
        dtype: jnp.dtype,
        remat: bool,
    ) -> tuple[jax.Array, Any]:
        rows, length = ids_BT.shape
        start_B = jnp.zeros(rows, jnp.int32)
        if prefix is not None:
            start_B = sharding.take_rows(prefix.lengths_P, prompt_B)
        angles = self.architecture.rope.angles(start_B[:, None] + jnp.arange(length))

        def run_layer(
            hidden_BTD: jax.Array, inputs: tuple[Layer, KVCache | None]
        ) -> tuple[jax.Array, KVCache | None]:
            layer = jax.tree.map(lambda raw, w: raw.view(w.dtype), inputs[0], self.layers)
            cache_P = inputs[1]

            def attend(
                queries: jax.Array, keys: jax.Array, values: jax.Array
            ) -> tuple[jax.Array, KVCache | None]:
                own = KVCache(by_row_and_head(keys), by_row_and_head(values))
                if cache_P is None:
                    return attention.attend_causally(queries, keys, values, start_B), own
                keys, values = (
                    jnp.concatenate(
                        [sharding.take_rows(shared, prompt_B, "heads").astype(dtype), new], 2
                    )
                    for shared, new in zip(cache_P, own, strict=True)
                )
                return attention.attend_causally(queries, keys, values, start_B), None

            return layer(hidden_BTD, angles, attend)

        hidden_BTD = self.embed_tokens.weight[...][ids_BT].astype(dtype)
        return jax.lax.scan(
            jax.checkpoint(run_layer, prevent_cse=False, policy=None if remat else _KEEP_PRODUCTS),
            sharding.constrain(hidden_BTD, "rows"),
            (jax.tree.map(_sliceable, self.layers), None if prefix is None else prefix.cache_LP),
        )


def by_row_and_head(array_BNSH: jax.Array) -> jax.Array:
    return sharding.constrain(array_BNSH, "rows", "heads")


def _sliceable(stacked: jax.Array) -> jax.Array:
    """A frozen model's 16-bit weights as integers: to slice bfloat16, a CPU widens all layers."""
    widens = stacked.dtype.itemsize == 2 and sharding.platform() == "cpu"
    return stacked.view(jnp.uint16) if widens else stacked

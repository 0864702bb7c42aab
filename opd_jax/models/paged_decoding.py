"""Decoding on a TPU: a scan over the layers, with one paged cache for all of them."""

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import decoding, int8_cache
from opd_jax.models.decoder import Decoder, KVCache, Prefix
from opd_jax.models.layers import Layer
from opd_jax.ops import head, paged_cache


def _pin(cache: jax.Array) -> jax.Array:
    return sharding.constrain(cache, *paged_cache.AXES)


class PagedDecoder:
    """This `SlotDecoder` leaves the layers stacked, since a TPU reads them there uncopied."""

    def __init__(
        self,
        model: Decoder,
        is_token_V: jax.Array,
        dtype: jnp.dtype,
        cache_scales_L: KVCache | None = None,
    ) -> None:
        self.architecture = model.architecture
        self.dtype, self.cache_scales_L = dtype, cache_scales_L
        self.norm = jax.tree.map(sharding.constrain, model.norm)
        # A layer at a time: moving a weight between two layouts can pass through a whole copy.
        layers = jax.lax.map(lambda layer: decoding.gathered(layer, dtype), model.layers)
        self.layers = jax.lax.optimization_barrier(layers)
        self.head = head.make_head(model.head_weight_VD, is_token_V, dtype)
        self.embeddings_VD = decoding.gathered_embeddings(model, dtype)

    def stages(self, prompt: int, cap: int) -> tuple[int, ...]:
        return (cap,)

    def tail_slots(self, settings: schema.Sampling, slots: int) -> int:
        """Returns 0, since the sampler can move slots only along a cache's first axis."""
        return 0

    def empty_cache(self, slots: int, length: int) -> KVCache:
        model = self.architecture
        shape = paged_cache.shape(model.layers, slots, model.kv_heads, length, model.head_width)
        empty = _pin(jnp.zeros(shape, jnp.int8 if self.cache_scales_L else self.dtype))
        return KVCache(empty, empty)

    def grown(self, cache: KVCache, more: int) -> KVCache:
        raise NotImplementedError("Its only stage has room for the cap.")

    def insert(
        self, cache: KVCache, prefix: Prefix, prompt_B: jax.Array, load_B: jax.Array
    ) -> KVCache:
        def load_layer(layer: jax.Array, cache: KVCache) -> KVCache:
            def load(stored: jax.Array, prompts_LPNSH: jax.Array) -> jax.Array:
                new_BNSH = sharding.take_rows(prompts_LPNSH[layer], prompt_B, "heads")
                new = paged_cache.widen(new_BNSH).swapaxes(0, 1)[:, None]
                corner = 0, layer, 0, 0, 0
                stored, new = _pin(stored), _pin(new)
                old = _pin(jax.lax.dynamic_slice(stored, corner, new.shape))
                new = jnp.where(load_B[:, None, None], new, old)
                return _pin(jax.lax.dynamic_update_slice(stored, new, corner))

            return jax.tree.map(load, cache, prefix.cache_LP)

        return jax.lax.fori_loop(0, self.architecture.layers, load_layer, cache)

    def decode(
        self, cache: KVCache, ids_B: jax.Array, positions_B: jax.Array
    ) -> tuple[jax.Array, KVCache]:
        angles = self.architecture.rope.angles(positions_B[:, None])

        def run_layer(
            carry: tuple[jax.Array, KVCache], inputs: tuple[Layer, jax.Array, KVCache | None]
        ) -> tuple[tuple[jax.Array, KVCache], None]:
            (hidden_BTD, cache), (layer, index, scales) = carry, inputs
            cache = jax.tree.map(_pin, cache)

            def attend(
                queries: jax.Array, keys: jax.Array, values: jax.Array
            ) -> tuple[jax.Array, KVCache]:
                mixed_BQH, stored = paged_cache.write_and_attend(
                    cache, (keys[:, :, 0], values[:, :, 0]), queries[:, 0], index, positions_B
                )
                return mixed_BQH[:, None], KVCache(*stored)

            return layer(hidden_BTD, angles, int8_cache.rounding(attend, scales)), None

        hidden_BTD = sharding.constrain(self.embeddings_VD[ids_B, None], "rows")
        stacked = self.layers, jnp.arange(self.architecture.layers), self.cache_scales_L
        with jax.named_scope("layers"):
            (hidden_BTD, cache), _ = jax.lax.scan(run_layer, (hidden_BTD, cache), stacked)
        return head.logits(self.head, self.norm(hidden_BTD)[:, 0]), cache

"""The decoder one token at a time, with a KV cache of slots."""

import functools
import operator
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import int8_cache, weights
from opd_jax.models.decoder import Decoder, KVCache, Prefix, by_row_and_head
from opd_jax.models.layers import Layer
from opd_jax.ops import attention, head, live_attention

# One entry a layer, [slots, N, S, H]. A slot holds its prompt and then its response, with no gap.
Cache = list[KVCache]

# Each stage compiles the token loop again, so they are few.
_SHORTEST_STAGE, _GROWTH = 128, 4
# Below this cap, the last responses end before a loop of their own has paid for compiling it.
SHORTEST_TAIL = 256


def gathered(layer: Layer, dtype: jnp.dtype) -> Layer:
    """Casts one layer of the stack, and gathers it over `fsdp`.

    Adapters stay apart: added to a weight in bfloat16, most of a young one would be rounded away.
    """

    def place(weight: jax.Array, stacked_axes: sharding.Axes) -> jax.Array:
        # Norms and biases are too small to be worth rounding.
        weight = weight.astype(dtype) if weight.ndim == 2 else weight
        return sharding.constrain(weight, *stacked_axes[1:], rules=sharding.DECODING)

    return weights.map_with_axes(place, layer)


def gathered_embeddings(model: Decoder, dtype: jnp.dtype) -> jax.Array:
    return sharding.constrain(model.embed_tokens.weight[...].astype(dtype), "vocabulary", None)


def cache_stages(prompt: int, cap: int, platform: str) -> tuple[int, ...]:
    """The response lengths that the cache has room for, in turn. A GPU attends over all of it."""
    stages, stage = [cap], cap // _GROWTH
    # A TPU has a kernel that reads only what is live.
    while platform != "tpu" and stage >= _SHORTEST_STAGE:
        # Earlier stages stay allocated, so each has to be far smaller than the next.
        if 2 * (prompt + stage) <= prompt + stages[0]:
            stages.insert(0, stage)
        stage //= _GROWTH
    return tuple(stages)


def tail_slots(settings: schema.Sampling, slots: int, is_one_cpu: bool) -> int:
    """How few slots the last responses move to, or 0. Only a CPU pays much for an idle slot."""
    has_tail = settings.max_new_tokens >= SHORTEST_TAIL and not settings.ignore_stop
    return slots // 4 if has_tail and is_one_cpu else 0


class SlotDecoder(Protocol):
    """This is what the sampler asks of a model. The cache's layout is the decoder's own."""

    def stages(self, prompt: int, cap: int) -> tuple[int, ...]: ...
    def tail_slots(self, settings: schema.Sampling, slots: int) -> int: ...
    def empty_cache(self, slots: int, length: int) -> Any: ...
    def grown(self, cache: Any, more: int) -> Any: ...
    def insert(self, cache: Any, prefix: Prefix, prompt_B: jax.Array, load_B: jax.Array) -> Any: ...
    def decode(
        self, cache: Any, ids_B: jax.Array, positions_B: jax.Array
    ) -> tuple[jax.Array, Any]: ...


class TokenDecoder:
    """A decoder laid out for decoding. Build it once a rollout, outside the token loop.

    Its weights are cast, gathered over `fsdp` and unstacked, because on a CPU a scan over stacked
    layers would copy each weight for every token.
    """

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
        layers = [
            gathered(jax.tree.map(operator.itemgetter(index), model.layers), dtype)
            for index in range(self.architecture.layers)
        ]
        # The barrier keeps the compiler from moving this work back into the loop.
        self.layers = jax.lax.optimization_barrier(layers)
        self.head = head.make_head(model.head_weight_VD, is_token_V, dtype)
        self.embeddings_VD = gathered_embeddings(model, dtype)

    def stages(self, prompt: int, cap: int) -> tuple[int, ...]:
        return cache_stages(prompt, cap, sharding.platform())

    def tail_slots(self, settings: schema.Sampling, slots: int) -> int:
        return tail_slots(settings, slots, sharding.is_one_cpu())

    def empty_cache(self, slots: int, length: int) -> Cache:
        shape = (slots, self.architecture.kv_heads, length, self.architecture.head_width)
        empty = by_row_and_head(jnp.zeros(shape, jnp.int8 if self.cache_scales_L else self.dtype))
        return [KVCache(empty, empty) for _ in self.layers]

    def grown(self, cache: Cache, more: int) -> Cache:
        padding = [(0, 0), (0, 0), (0, more), (0, 0)]
        return jax.tree.map(lambda x_BNSH: by_row_and_head(jnp.pad(x_BNSH, padding)), cache)

    def insert(self, cache: Cache, prefix: Prefix, prompt_B: jax.Array, load_B: jax.Array) -> Cache:
        """Copies prompt `prompt_B[b]` to the start of each slot b that `load_B` marks."""

        def load(stored_BNSH: jax.Array, prompts_PNSH: jax.Array) -> jax.Array:
            start_BNSH = stored_BNSH[:, :, : prompts_PNSH.shape[2]]
            new_BNSH = sharding.take_rows(prompts_PNSH, prompt_B, "heads")
            start_BNSH = jnp.where(load_B[:, None, None, None], new_BNSH, start_BNSH)
            return by_row_and_head(
                jax.lax.dynamic_update_slice_in_dim(stored_BNSH, start_BNSH, 0, axis=2)
            )

        keys_LP, values_LP = prefix.cache_LP
        return [
            KVCache(load(stored.keys, keys_LP[index]), load(stored.values, values_LP[index]))
            for index, stored in enumerate(cache)
        ]

    def decode(
        self, cache: Cache, ids_B: jax.Array, positions_B: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Reads one token in each slot. Returns the next token's logits, and the cache."""
        angles = self.architecture.rope.angles(positions_B[:, None])
        visible_BTS = jnp.arange(cache[0].keys.shape[2]) <= positions_B[:, None, None]

        def attend(
            stored: KVCache, queries: jax.Array, keys: jax.Array, values: jax.Array
        ) -> tuple[jax.Array, KVCache]:
            write = jax.vmap(lambda slot, new, position: slot.at[:, position].set(new[:, 0]))
            keys = by_row_and_head(write(stored.keys, keys, positions_B))
            values = by_row_and_head(write(stored.values, values, positions_B))
            if live_attention.pays(keys.shape[2]):
                mixed = live_attention.attend(queries, keys, values, positions_B)
                return mixed, KVCache(keys, values)
            read = keys.astype(queries.dtype), values.astype(queries.dtype)
            return attention.attend(queries, *read, visible_BTS), KVCache(keys, values)

        hidden_BTD = sharding.constrain(self.embeddings_VD[ids_B, None], "rows")
        new_cache = []
        for index, (layer, stored) in enumerate(zip(self.layers, cache, strict=True)):
            scales = jax.tree.map(operator.itemgetter(index), self.cache_scales_L)
            own = int8_cache.rounding(functools.partial(attend, stored), scales)
            hidden_BTD, stored = layer(hidden_BTD, angles, own)
            new_cache.append(stored)
        return head.logits(self.head, self.norm(hidden_BTD)[:, 0]), new_cache

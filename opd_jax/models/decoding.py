"""The decoder runs one token in each of many slots, over a paged KV cache."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.models import int8_cache, weights
from opd_jax.models.decoder import Decoder, KVCache
from opd_jax.models.layers import Angles, Joined, Layer
from opd_jax.ops import head, paged

# One entry a layer, laid out as in `ops/paged.py`.
Cache = list[KVCache]


class Tables(NamedTuple):
    embeddings_VD: jax.Array
    head_VD: jax.Array


def gathered_tables(model: Decoder, dtype: jnp.dtype) -> Tables:
    """Casts the embeddings and the head, and gathers them over `fsdp`, on the training mesh.

    Moved to the decoding mesh as they are, the compiler would copy each whole in float32.
    """
    both = model.embed_tokens.weight[...], model.head_weight_VD
    cast = jax.lax.optimization_barrier(
        [
            sharding.constrain(x.astype(dtype), "vocabulary", "width")
            for x in both[: 2 - (model.lm_head is None)]
        ]
    )
    gathered = [sharding.constrain(x_VD, "vocabulary", None) for x_VD in cast]
    return Tables(gathered[0], gathered[-1])


def gathered(layer: Layer, dtype: jnp.dtype) -> Layer:
    """Casts one layer of the stack, and gathers it over `fsdp`.

    Adapters stay apart: added to a weight in bfloat16, most of a young one would be rounded away.
    """

    def place(weight: jax.Array, stacked_axes: sharding.Axes) -> jax.Array:
        # Norms and biases are too small to be worth rounding.
        weight = weight.astype(dtype) if weight.ndim == 2 else weight
        return sharding.constrain(weight, *stacked_axes[1:], rules=sharding.DECODING)

    return weights.map_with_axes(place, layer)


class TokenDecoder:
    """This is a decoder laid out for decoding. Build it once a rollout, outside the token loop.

    Its weights are cast, gathered over `fsdp` and unstacked, because a scan over stacked layers
    would copy each weight for every token.
    """

    def __init__(
        self,
        model: Decoder,
        tables: Tables,
        is_token_V: jax.Array,
        dtype: jnp.dtype,
        kernel: str,
        cache_scales_L: KVCache | None,
    ) -> None:
        self.architecture, self._scales_L = model.architecture, cache_scales_L
        self._norm = jax.tree.map(sharding.constrain, model.norm)
        layers = [
            gathered(jax.tree.map(operator.itemgetter(index), model.layers), dtype)
            for index in range(self.architecture.layers)
        ]
        # The barriers keep the compiler from moving this work back into the loop.
        self._layers = jax.tree.map(
            jax.lax.optimization_barrier, [(own, Joined.of(own)) for own in layers]
        )
        self._head = head.make_head(tables.head_VD, is_token_V, dtype)
        self._embeddings_VD = sharding.constrain(tables.embeddings_VD, "vocabulary", None)
        # One function for all layers, so that it is traced and lowered once.
        self._run_layer = jax.jit(functools.partial(_run_layer, kernel))

    def decode(
        self, cache: Cache, pages_BJ: jax.Array, ids_B: jax.Array, lengths_B: jax.Array
    ) -> tuple[jax.Array, Cache]:
        """Returns the next token's logits and the cache. `lengths_B` counts `ids_B`, or is 0.

        Slots with the same pages continue one response, and each sees the shorter ones' tokens.
        """
        table = paged.table(cache[0].keys, pages_BJ, lengths_B)
        angles = self.architecture.rope.angles(sharding.constrain(lengths_B, "rows")[:, None] - 1)
        hidden_B1D, new_cache = sharding.constrain(self._embeddings_VD[ids_B, None], "rows"), []
        for index, (layer, stored) in enumerate(zip(self._layers, cache, strict=True)):
            scales = jax.tree.map(operator.itemgetter(index), self._scales_L)
            hidden_B1D, stored = self._run_layer(*layer, stored, scales, table, hidden_B1D, angles)
            new_cache.append(stored)
        return head.logits(self._head, self._norm(hidden_B1D)[:, 0]), new_cache


def _run_layer(
    kernel: str,
    layer: Layer,
    joined: Joined,
    stored: KVCache,
    scales: KVCache | None,
    table: paged.PageTable,
    hidden_B1D: jax.Array,
    angles: Angles,
) -> tuple[jax.Array, KVCache]:
    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array) -> tuple[jax.Array, KVCache]:
        new_BNH = keys[:, :, 0], values[:, :, 0]
        mixed_BQH, written = paged.write_and_attend(
            kernel, (*stored,), new_BNH, queries[:, 0], table
        )
        return mixed_BQH[:, None], KVCache(*written)

    return layer(hidden_B1D, angles, int8_cache.rounding(attend, scales), joined)


def insert(cache: Cache, sequences_LP: KVCache, *places: jax.Array) -> Cache:
    """This is `paged.insert` for the keys and the values."""
    keys = paged.insert([own.keys for own in cache], sequences_LP.keys, *places)
    values = paged.insert([own.values for own in cache], sequences_LP.values, *places)
    return [*map(KVCache, keys, values)]

"""The decoder runs one token in each of many slots, whose mixers keep their states."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.models import int8_cache, weights
from opd_jax.models.decoder import Decoder, Layer, Marks, embedded
from opd_jax.models.mixer import Arrivals, Cursors, Room
from opd_jax.ops import head
from opd_jax.ops.paged import KVCache

# For each kind of layer, each layer's state.
Cache = list[list[Any]]
# For each kind of layer that has keys and values, their scales in an int8 cache.
Scales = list[KVCache | None]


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
        weight = weight.astype(dtype) if weight.ndim > 1 else weight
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
        room: Room,
        scales: Scales,
    ) -> None:
        self._architecture, self._room, self._scales = model.architecture, room, scales
        self._norm = sharding.everywhere(model.norm)
        layers = [
            [gathered(jax.tree.map(operator.itemgetter(n), stack), dtype) for n in range(len(own))]
            for stack, own in zip(model.stacks, model.architecture.kinds.values(), strict=True)
        ]
        # The barriers keep the compiler from moving this work back into the loop.
        self._layers = jax.tree.map(
            jax.lax.optimization_barrier, [[(x, x.joined()) for x in own] for own in layers]
        )
        self._head = head.make_head(tables.head_VD, is_token_V, dtype)
        self._embeddings_VD = sharding.constrain(tables.embeddings_VD, "vocabulary", None)
        # One function for all layers of a kind, so that it is traced and lowered once. The partial
        # is a new object, which gives each decoder a trace cache of its own.
        self._run_layer = jax.jit(functools.partial(_run_layer))

    def decode(self, cache: Cache, lanes: Cursors, ids_B: jax.Array) -> tuple[jax.Array, Cache]:
        """Returns each lane's logits for its next token, and the cache.

        A lane sees the tokens of the shorter lanes of its slot.
        """
        model, table_VD = self._architecture, self._embeddings_VD
        places = [
            own[0][0].mixer.in_lanes(self._room, states[0], lanes)
            for own, states in zip(self._layers, cache, strict=True)
        ]
        marks = Marks(*[sharding.constrain(lanes.lengths_B[:, None] > 0, "rows")] * 2)
        hidden_B1D = embedded(model, table_VD, ids_B[:, None], table_VD.dtype)
        new: Cache = [[] for _ in cache]
        for kind in model.kind_numbers:
            index = len(new[kind])
            scales = jax.tree.map(operator.itemgetter(index), self._scales[kind])
            hidden_B1D, state = self._run_layer(
                *self._layers[kind][index],
                cache[kind][index],
                scales,
                places[kind],
                marks,
                hidden_B1D,
            )
            new[kind].append(state)
        return head.logits(self._head, self._norm(hidden_B1D)[:, 0]), new


def _run_layer(
    layer: Layer,
    joined: Any,
    state: Any,
    scales: KVCache | None,
    place: Any,
    marks: Marks,
    hidden_B1D: jax.Array,
) -> tuple[jax.Array, Any]:
    place = place._replace(scales=scales) if scales else place
    return layer(hidden_B1D, lambda x: layer.mixer.decode(x, place, state), marks, joined)[:2]


def empty_cache(model: Decoder, room: Room) -> Cache:
    kinds = model.architecture.kinds.values()
    return [
        [stack.mixer.init_state(room)] * len(own)
        for stack, own in zip(model.stacks, kinds, strict=True)
    ]


def int8_scales(model: Decoder, room: Room, prompts: list[Any], lengths_P: jax.Array) -> Scales:
    """Takes what `Decoder.prefill` has kept of the prompts."""
    return [
        int8_cache.scales(own, lengths_P, kind.rope)
        if room.dtype == jnp.int8 and isinstance(own, KVCache)
        else None
        for kind, own in zip(model.architecture.kinds, prompts, strict=True)
    ]


def insert(
    model: Decoder,
    room: Room,
    cache: Cache,
    kept: list[Any],
    new: Arrivals,
    owners: Sequence[jax.Array],
) -> Cache:
    """This is `Mixer.insert` for every kind of layer."""
    return [
        stack.mixer.insert(room, states, own, new, owners)
        for stack, states, own in zip(model.stacks, cache, kept, strict=True)
    ]

"""These count a model's arithmetic and its memory, by the kinds of its layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opd_jax.models.architecture import Architecture, LayerKind
from opd_jax.models.attention import CacheShape
from opd_jax.models.mixer import Room


def over_layers(model: Architecture, count: Callable[[LayerKind], Any], mixer: str = "") -> Any:
    """Adds up a count over all layers, or over those with this mixer."""
    kinds = model.kinds.items()
    return sum(len(own) * count(kind) for kind, own in kinds if mixer in ("", kind.mixer))


def mixer_width(model: Architecture, kind: LayerKind) -> int:
    """Counts the outputs of a mixer's projections, and the inputs of its last."""
    if kind.mixer == "attention":
        return ((2 + model.attention_gate) * model.heads + 2 * model.kv_heads) * model.head_width
    assert model.delta
    return sum(model.delta.channels) + 2 * (model.delta.channels[2] + model.delta.value_heads)


def layer_weights(model: Architecture, tokens: float = 1) -> float:
    """Counts the weights that so many tokens use between them, if their experts are random."""

    def of_layer(kind: LayerKind) -> float:
        width: float = 3 * model.active_mlp_width(kind)
        if kind.has_experts and (own := model.experts):
            used = own.count * (1 - (1 - own.active / own.count) ** tokens)
            width += 3 * (used - own.active) * own.width + own.count
        return model.width * (mixer_width(model, kind) + width)

    return over_layers(model, of_layer)


def expert_weights(model: Architecture) -> int:
    own = model.experts
    return 3 * model.expert_layers * own.count * own.width * model.width if own else 0


def head_weights(model: Architecture) -> int:
    return model.vocabulary * model.width


def used_weights(model: Architecture, tokens: float = 1) -> float:
    return layer_weights(model, tokens) + head_weights(model)


def pairs(model: Architecture, start: np.ndarray, end: np.ndarray) -> float:
    """Counts, in all layers, the keys that the positions from each `start` to its `end` see."""

    def up_to(length: np.ndarray, kind: LayerKind) -> np.ndarray:
        seen = np.minimum(length, kind.window or np.inf)
        return seen * (length - seen / 2)

    return over_layers(
        model, lambda kind: (up_to(end, kind) - up_to(start, kind)).sum(), "attention"
    )


def key_value_size(model: Architecture) -> int:
    """Counts one position's keys and values in one layer."""
    return 2 * model.kv_heads * model.head_width


def recurrent_size(model: Architecture) -> int:
    """Counts the float32 numbers in one text's recurrent states, in all layers."""
    if not (own := model.delta):
        return 0
    size = own.channels[2] * own.key_width + (own.taps - 1) * sum(own.channels)
    return over_layers(model, lambda _: size, "delta_net")


def kept_bytes(
    model: Architecture, positions: float, texts: float, itemsize: float, tensor: int
) -> float:
    """Counts what a prefill keeps of so many positions and ends of texts, on one device."""
    layers = over_layers(model, lambda _: 1, "attention")
    return _state_bytes(model, layers * positions * itemsize, texts, tensor)


def state_bytes(model: Architecture, room: Room, itemsize: float, tensor: int) -> float:
    """Counts what the slots of one shard of rows hold on one device."""

    def positions(kind: LayerKind) -> int:
        pages, page, _ = CacheShape.of(kind, room)
        return pages * page

    return _state_bytes(
        model, over_layers(model, positions, "attention") * itemsize, room.slots, tensor
    )


def _state_bytes(model: Architecture, position_bytes: float, texts: float, tensor: int) -> float:
    def split(heads: int) -> int:
        return tensor if heads % tensor == 0 else 1

    recurrent = (
        4 * texts * recurrent_size(model) / split(model.delta.key_heads if model.delta else 1)
    )
    return position_bytes * key_value_size(model) / split(model.kv_heads) + recurrent

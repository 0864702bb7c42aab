"""A family maps transformers' config and tensor names to ours. Most start from `usual`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from opd_jax.models import rope
from opd_jax.models.architecture import Architecture, LayerKind

_ACTIVATIONS: dict[str, Any] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}


class Unsupported(Exception):
    """Its arguments name a feature that the decoder would get wrong, and what to do instead."""


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    # As under `architectures` in config.json.
    class_name: str
    # It takes transformers' config of the text model.
    read: Callable[[Any], Architecture]
    # How an export begins the names of the decoder's tensors, and what it calls the head.
    body: str = "model."
    head: str = "lm_head.weight"
    # Where the decoder is in what `AutoModelForCausalLM` builds. peft names adapters by that.
    module: str = "model."
    # The tensors that a run carries along untouched, such as a vision tower's, begin with these.
    untouched: tuple[str, ...] = ()
    # Whether an export holds a layer's experts in two tensors, or in three for each.
    fuses_experts: bool = False


def usual(config: Any, **own: Any) -> Architecture:
    """Reads what the families spell alike. `own` adds to that, or replaces it."""
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise Unsupported(
            f"the activation {activation}", f"Supported are: {', '.join(_ACTIVATIONS)}."
        )
    bias = getattr(config, "attention_bias", False)
    read = {
        "vocabulary": config.vocab_size,
        "width": config.hidden_size,
        "mlp_width": getattr(config, "intermediate_size", 0),
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_width": _head_width(config),
        "context": config.max_position_embeddings,
        "norm_epsilon": config.rms_norm_eps,
        "tied_head": config.tie_word_embeddings,
        "qkv_bias": bias,
        "output_bias": bias,
        "activation": _ACTIVATIONS[activation],
    }
    return Architecture(**read | own)


def by_layer_types(config: Any) -> tuple[LayerKind, ...]:
    return tuple(attention(config, name) for name in config.layer_types)


def alike(config: Any, window: int | None) -> tuple[LayerKind, ...]:
    """Returns the pattern of a family whose layers all have the same attention."""
    name = "sliding_attention" if window else "full_attention"
    return (attention(config, name),) * config.num_hidden_layers


def attention(config: Any, layer_type: str, rotates_part: bool = False) -> LayerKind:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise Unsupported(f"layers of the type {layer_type}", "Choose a model without them.")
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    share = parameters.get("partial_rotary_factor") or 1
    if share != 1 and not rotates_part:
        raise Unsupported("partial_rotary_factor", "Choose a model that rotates whole heads.")
    width = int(_head_width(config) * share)
    return LayerKind(
        rope=rope.from_parameters(parameters, width, config.max_position_embeddings),
        window=int(config.sliding_window) if layer_type == "sliding_attention" else 0,
    )


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

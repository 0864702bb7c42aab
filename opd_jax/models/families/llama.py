"""Llama, of which SmolLM2 is one, and Mistral, which may have a window."""

from typing import Any

from opd_jax.models.architecture import Architecture
from opd_jax.models.families.family import Family, alike, by_layer_types, usual


def _llama(config: Any) -> Architecture:
    return usual(config, pattern=alike(config, None), mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    # transformers reads a config with `layer_types` as Ministral's, which follows them.
    has_types = getattr(config, "layer_types", None)
    pattern = by_layer_types(config) if has_types else alike(config, config.sliding_window)
    return usual(config, pattern=pattern, qkv_bias=False, output_bias=False)


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama),
    Family("mistral", "MistralForCausalLM", _mistral),
)

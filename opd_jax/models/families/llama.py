"""Llama, of which SmolLM2 is one, and Mistral, which may give all its layers a window."""

from typing import Any

from opd_jax.models.architecture import Architecture
from opd_jax.models.families.family import Family, alike, usual


def _llama(config: Any) -> Architecture:
    return usual(config, pattern=alike(config, None), mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> Architecture:
    pattern = alike(config, config.sliding_window)
    return usual(config, pattern=pattern, qkv_bias=False, output_bias=False)


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama),
    Family("mistral", "MistralForCausalLM", _mistral),
)

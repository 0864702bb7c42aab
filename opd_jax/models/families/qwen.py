"""Qwen2 has biases on its queries, keys and values. Qwen3 has norms there, and may have experts."""

import dataclasses
from typing import Any

from opd_jax.models.architecture import Architecture, ExpertSizes
from opd_jax.models.families.family import Family, alike, by_layer_types, usual


def _qwen2(config: Any) -> Architecture:
    return usual(config, pattern=by_layer_types(config), qkv_bias=True, output_bias=False)


def _qwen3(config: Any) -> Architecture:
    return usual(config, pattern=by_layer_types(config), qk_norm="head")


def _qwen3_moe(config: Any) -> Architecture:
    def has_experts(layer: int) -> bool:
        is_sparse = config.num_experts > 0 and (layer + 1) % config.decoder_sparse_step == 0
        return is_sparse and layer not in config.mlp_only_layers

    pattern = tuple(
        dataclasses.replace(kind, has_experts=has_experts(layer))
        for layer, kind in enumerate(alike(config, config.sliding_window))
    )
    experts = ExpertSizes(
        count=config.num_experts,
        active=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        renormalises=config.norm_topk_prob,
    )
    return usual(config, pattern=pattern, qk_norm="head", experts=experts)


FAMILIES = (
    Family("qwen2", "Qwen2ForCausalLM", _qwen2),
    Family("qwen3", "Qwen3ForCausalLM", _qwen3),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe),
)

"""Qwen3.5 has Gated DeltaNet in most layers, and as a rule comes with a vision tower."""

import dataclasses
import functools
from typing import Any

from opd_jax.models.architecture import Architecture, DeltaSizes, ExpertSizes, LayerKind
from opd_jax.models.families.family import Family, attention, usual


def _read(config: Any, experts: ExpertSizes | None = None) -> Architecture:
    # In text, the three axes of its rope have the same position, so it is an ordinary one.
    kinds = (
        LayerKind("delta_net")
        if name == "linear_attention"
        else attention(config, name, rotates_part=True)
        for name in config.layer_types
    )
    return usual(
        config,
        pattern=tuple(dataclasses.replace(kind, has_experts=bool(experts)) for kind in kinds),
        qk_norm="head",
        norm_offset=1.0,
        attention_gate=True,
        experts=experts,
        delta=DeltaSizes(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_width=config.linear_key_head_dim,
            value_width=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        ),
    )


def _with_experts(config: Any) -> Architecture:
    experts = ExpertSizes(
        count=config.num_experts,
        active=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.shared_expert_intermediate_size,
    )
    return _read(config, experts)


_text = functools.partial(Family, untouched=("model.visual.", "mtp."), fuses_experts=True)
_wrapped = functools.partial(_text, body="model.language_model.")
FAMILIES = (
    _wrapped("qwen3_5", "Qwen3_5ForConditionalGeneration", _read),
    _text("qwen3_5_text", "Qwen3_5ForCausalLM", _read),
    _wrapped("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _with_experts),
    _text("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _with_experts),
)

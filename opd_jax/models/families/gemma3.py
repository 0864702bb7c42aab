"""Gemma 3 has a window in most layers, and norms on both sides of each branch."""

from typing import Any

from opd_jax.models.architecture import Architecture
from opd_jax.models.families.family import Family, Unsupported, by_layer_types, usual


def _read(config: Any) -> Architecture:
    for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, key):
            raise Unsupported(key, "Choose a model without it.")
    return usual(
        config,
        pattern=by_layer_types(config),
        qk_norm="head",
        norms="both",
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        query_scalar=config.query_pre_attn_scalar,
    )


_TOWER = "vision_tower.", "multi_modal_projector."
FAMILIES = (
    Family(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        _read,
        body="language_model.model.",
        head="language_model.lm_head.weight",
        module="model.language_model.",
        untouched=(*_TOWER, *(f"model.{name}" for name in _TOWER)),
    ),
    Family("gemma3_text", "Gemma3ForCausalLM", _read),
)

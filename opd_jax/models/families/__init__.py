"""This reads a Hugging Face config.json, and refuses by name what the decoder would get wrong."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from opd_jax.errors import UserError, first_line
from opd_jax.models import fp8, rope
from opd_jax.models.architecture import Architecture
from opd_jax.models.families import gemma3, llama, olmo3, qwen, qwen3_5, smollm3
from opd_jax.models.families.family import Family, Unsupported

FAMILIES = {
    family.model_type: family
    for module in (llama, qwen, qwen3_5, gemma3, olmo3, smollm3)
    for family in module.FAMILIES
}


def of(raw: Mapping[str, Any]) -> Family:
    """Takes a config that `architecture` has accepted."""
    return FAMILIES[raw["model_type"]]


def flattened(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a wrapped text model's keys to its wrapper's, which come first where they are set."""
    own = {key: value for key, value in raw.items() if value is not None}
    return (raw.get("text_config") or {}) | own


def parse(raw: Mapping[str, Any]) -> Any:
    """Returns transformers' config, which has each family's defaults and reads older spellings."""
    import transformers

    return transformers.CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(dict(raw)))


def architecture(raw: Mapping[str, Any], name: str) -> Architecture:
    """`raw` is the content of config.json, and `name` names the model in errors."""
    try:
        _check(raw)
        config = parse(raw)
        read = of(raw).read(config.get_text_config())
        # A wrapper may be the only one to say so. Two stored tables that differ untie it again.
        return dataclasses.replace(read, tied_head=read.tied_head or config.tie_word_embeddings)
    except Unsupported as refusal:
        feature, fix = refusal.args
        raise UserError(f"{name} uses {feature}, which opd_jax does not support. {fix}") from None
    except Exception as error:
        raise UserError(
            f"The config.json of {name} is not valid: {first_line(error)}. Correct it."
        ) from error


def _check(raw: Mapping[str, Any]) -> None:
    family = FAMILIES.get(str(raw.get("model_type")))
    classes = raw.get("architectures") or [family.class_name if family else "unnamed"]
    if not family or classes != [family.class_name]:
        raise Unsupported(
            f"the architecture {classes[0]} (model_type {raw.get('model_type')})",
            f"Choose a language model of one of these types: {', '.join(FAMILIES)}.",
        )
    quantisation = raw.get("quantization_config") or raw.get("quantization")
    if quantisation and not fp8.is_named_by(quantisation):
        method = quantisation.get("quant_method", "unnamed method")
        raise Unsupported(
            f"quantised weights ({method})", "Choose the unquantised model, or one in FP8."
        )
    text = raw.get("text_config") or raw
    scaling = text.get("rope_scaling") or text.get("rope_parameters") or {}
    for own in (scaling, *(value for value in scaling.values() if isinstance(value, dict))):
        if (rope_type := own.get("rope_type", own.get("type", "default"))) not in rope.TYPES:
            raise Unsupported(
                f"the rope type {rope_type}", f"Supported are: {', '.join(rope.TYPES)}."
            )
    if text.get("rope_interleaved"):
        raise Unsupported("rope_interleaved", "Choose a model in transformers' own rope layout.")

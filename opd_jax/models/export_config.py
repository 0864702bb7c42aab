"""An export's config.json is its source's, changed only where it would now be wrong or unread."""

from collections.abc import Callable, Mapping
from typing import Any

from opd_jax.models import families


def of(source: dict[str, Any], tied_head: bool, dtype: str) -> dict[str, Any]:
    parsed = families.parse(source).get_text_config()

    def changed(config: dict[str, Any]) -> dict[str, Any]:
        # The first names code that is not copied, and the second a rounding that is undone.
        kept = {
            key: own
            for key, own in config.items()
            if key not in ("auto_map", "quantization_config")
        }
        # transformers 4 reads the second spelling of the dtype, and only its own of the rope.
        return (
            kept | {"dtype": dtype, "torch_dtype": dtype} | _rope_in_both_spellings(config, parsed)
        )

    return _with_its_text(changed, with_head(source, tied_head))


def with_head(config: dict[str, Any], tied_head: bool) -> dict[str, Any]:
    """Corrects a config that calls a head tied although the model has one of its own."""
    if tied_head or not families.architecture(config, "The student").tied_head:
        return config
    return _with_its_text(lambda own: own | {"tie_word_embeddings": False}, config)


def _with_its_text(
    change: Callable[[dict[str, Any]], dict[str, Any]], config: dict[str, Any]
) -> dict[str, Any]:
    text = config.get("text_config")
    return change(config) | ({"text_config": change(text)} if text else {})


def _rope_in_both_spellings(config: Mapping[str, Any], parsed: Any) -> dict[str, Any]:
    """Returns nothing for a config in the older spelling alone, which every version reads."""
    if not config.get("rope_parameters") and "rope_theta" not in (config.get("rope_scaling") or {}):
        return {}
    if "linear_attention" in (getattr(parsed, "layer_types", None) or ()):
        return {}  # transformers 4 has no such family.
    whole = parsed.rope_parameters
    parameters, others = whole.get("full_attention", whole), {}
    if parsed.model_type == "gemma3_text":
        others["rope_local_base_freq"] = whole["sliding_attention"]["rope_theta"]
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    if scaling.get("factor", 1) is None:
        context = config["max_position_embeddings"]
        scaling["factor"] = context / scaling["original_max_position_embeddings"]
    return others | {
        "rope_parameters": whole,
        "rope_theta": parameters["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }

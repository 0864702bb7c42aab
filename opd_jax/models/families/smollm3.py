"""SmolLM3 is a Llama in which some layers have no rope."""

import dataclasses
from typing import Any

from opd_jax.models.architecture import Architecture
from opd_jax.models.families.family import Family, by_layer_types, usual


def _read(config: Any) -> Architecture:
    # Against its name, `no_rope_layers` has a 1 where a layer has a rope.
    pattern = tuple(
        kind if config.no_rope_layers[layer] else dataclasses.replace(kind, rope=None)
        for layer, kind in enumerate(by_layer_types(config))
    )
    return usual(config, pattern=pattern, mlp_bias=config.mlp_bias)


FAMILIES = (Family("smollm3", "SmolLM3ForCausalLM", _read),)

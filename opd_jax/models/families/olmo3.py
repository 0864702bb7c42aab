"""OLMo 3 has its norms after each branch, and its queries' and keys' norms span all heads."""

from typing import Any

from opd_jax.models.architecture import Architecture
from opd_jax.models.families.family import Family, by_layer_types, usual


def _read(config: Any) -> Architecture:
    return usual(config, pattern=by_layer_types(config), qk_norm="projection", norms="after")


FAMILIES = (Family("olmo3", "Olmo3ForCausalLM", _read),)

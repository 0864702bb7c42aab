"""The size of a model's weights shows whether it is broken, without running it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import hosts
from opd_jax.models import weights

# Trained models stay far below this, and near it a layer overflows float32.
LARGEST_SOUND = 1e6


def by_name(tree: Any) -> dict[str, float]:
    """Returns the largest absolute value in each array, or infinity if one is not finite."""
    sizes = hosts.interruptible(lambda: jax.device_get(_largest(weights.by_name(tree), False)))
    return {name: float(size) for name, size in sizes.items()}


def fault(name: str, weight: jax.Array) -> str:
    """Names the stored tensor of this weight that no sound model has, if there is one."""
    is_stacked = name.startswith("layers.")
    size_L = hosts.interruptible(lambda: np.asarray(_largest(weight, is_stacked)))
    if (size := float(size_L.max())) <= LARGEST_SOUND:
        return ""
    tensor = weights.hugging_face_names(name, len(weight))[size_L.argmax()]
    return f"{tensor} holds " + (f"{size:.3g}" if math.isfinite(size) else "NaN or infinity")


@functools.partial(jax.jit, static_argnums=1)
def _largest(tree: Any, by_layer: bool) -> Any:
    def largest(array: jax.Array) -> jax.Array:
        # Not every device's maximum passes a NaN on.
        sizes = jnp.where(jnp.isnan(array), jnp.inf, jnp.abs(array))
        return sizes.max(tuple(range(by_layer, array.ndim))).astype(jnp.float32)

    return jax.tree.map(largest, tree)

"""A frozen decoder whose projections are held in int8, with a scale for each output."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding

from opd_jax import hosts
from opd_jax.models import weights
from opd_jax.models.decoder import Decoder
from opd_jax.models.layers import Linear
from opd_jax.ops import linear

# A router's and a gate's weights are small, and their rounding would matter most.
_LARGE = "_proj", "in_proj_qkv", "in_proj_z"


class Int8Linear(nnx.Module):
    """A stacked `Linear`, rounded. An abstract one stays abstract."""

    def __init__(self, exact: Linear) -> None:
        (weight,), axes = jax.tree.leaves(exact.weight), exact.weight.axes
        mesh, spec = weight.sharding.mesh, weight.sharding.spec
        places = weight.sharding, NamedSharding(mesh, jax.P(*spec[: weight.ndim - 1]))
        rounding = jax.jit(_rounded, out_shardings=places)
        whole, scale = (rounding if isinstance(weight, jax.Array) else rounding.eval_shape)(weight)
        self.weight, self.scale = nnx.Param(whole, axes=axes), nnx.Param(scale, axes=axes[:-1])
        self.bias = exact.bias

    def matrix(self, dtype: jnp.dtype) -> jax.Array:
        return (self.weight[...] * self.scale[...][..., None]).astype(dtype)

    def __call__(self, inputs_BTD: jax.Array) -> jax.Array:
        dtype = inputs_BTD.dtype
        outputs = linear.project(inputs_BTD, self.weight[...].astype(dtype), dtype)
        outputs *= self.scale[...]
        return (outputs if self.bias is None else outputs + self.bias[...]).astype(dtype)


def _rounded(weight_LOD: jax.Array) -> tuple[jax.Array, jax.Array]:
    largest_LO = jnp.abs(weight_LOD).max(-1).astype(jnp.float32)
    scale_LO = jnp.where(largest_LO > 0, largest_LO / 127, 1)
    return jnp.round(weight_LOD / scale_LO[..., None]).astype(jnp.int8), scale_LO


def quantised(
    shapes: Decoder, load: Callable[[str, Any], Any] = lambda name, shape: shape
) -> Decoder:
    """`load` gives each weight by its name. Only one projection at a time is held unrounded."""

    def fill(path: Any, node: Any) -> Any:
        name = weights.name_of(path)
        node = weights.map_named(lambda own, x: load(f"{name}.{own}".rstrip("."), x), node)
        if not (isinstance(node, Linear) and name.endswith(_LARGE)):
            return node
        return hosts.interruptible(lambda: jax.block_until_ready(Int8Linear(node)))

    return jax.tree.map_with_path(fill, shapes, is_leaf=lambda x: isinstance(x, Linear | nnx.Param))

"""These are a layer's small parts. Attributes have Hugging Face's names, and weights its layout."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opd_jax import sharding
from opd_jax.models.architecture import Architecture
from opd_jax.ops import linear

# Declares a weight from its shape and its logical axes.
Declare = Callable[[tuple[int, ...], sharding.Axes], nnx.Param]
# Names a result that is costly to compute again, for rematerialisation policies.
KEPT = "kept"
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
}


class Linear(nnx.Module):
    """It computes in its input's dtype. The weight is [outputs, inputs]."""

    def __init__(
        self, declare: Declare, shape: tuple[int, ...], axes: sharding.Axes, bias: bool = False
    ) -> None:
        self.weight = declare(shape, axes)
        self.bias = declare(shape[:1], axes[:1]) if bias else None

    def matrix(self, dtype: jnp.dtype) -> jax.Array:
        return self.weight[...].astype(dtype)

    def __call__(self, inputs_BTD: jax.Array, result_dtype: jnp.dtype | None = None) -> jax.Array:
        dtype = inputs_BTD.dtype
        outputs = linear.project(inputs_BTD, self.matrix(dtype), result_dtype or dtype)
        return outputs if self.bias is None else outputs + self.bias[...].astype(outputs.dtype)


# Projections of one input, each with the widths of the parts into which its outputs fall.
Inputs = list[tuple[Linear, tuple[int, ...]]]


class Joined(NamedTuple):
    """A pass of decoding is bound by its number of products, so those of one input become one.

    Each shard of the outputs has its share of every part.
    """

    weight_ZOD: jax.Array
    bias_ZO: jax.Array | None

    @classmethod
    def of(cls, inputs: Inputs) -> "Joined | None":
        """Returns None for projections that have adapters, are in int8, or do not split evenly."""
        shards = mesh.shape["tensor"] if (mesh := sharding.current()) else 1
        if not inputs or any(
            type(own) is not Linear or width % shards for own, widths in inputs for width in widths
        ):
            return None

        def joined(name: str) -> jax.Array:
            parts = (
                x for own, widths in inputs for x in _split(getattr(own, name)[...], widths, 0)
            )
            by_shard = [x.reshape(shards, -1, *x.shape[1:]) for x in parts]
            return sharding.constrain(jnp.concatenate(by_shard, 1), "heads")

        return cls(joined("weight"), None if inputs[0][0].bias is None else joined("bias"))

    def __call__(self, inputs_BTD: jax.Array, widths: list[int]) -> list[jax.Array]:
        shards, dtype = len(self.weight_ZOD), inputs_BTD.dtype
        outputs = linear.project(inputs_BTD, jax.lax.collapse(self.weight_ZOD, 0, 2), dtype)
        outputs_BTZO = outputs.reshape(*outputs.shape[:2], shards, -1)
        if self.bias_ZO is not None:
            outputs_BTZO += self.bias_ZO.astype(dtype)
        parts = jax.lax.split(outputs_BTZO, [width // shards for width in widths], axis=3)
        return [jax.lax.collapse(part, 2, 4) for part in parts]


def _split(array: jax.Array, widths: tuple[int, ...], axis: int) -> list[jax.Array]:
    return [array] if len(widths) == 1 else [*jax.lax.split(array, widths, axis)]


def project(inputs_BTD: jax.Array, inputs: Inputs, joined: Joined | None) -> list[jax.Array]:
    """Returns every part of every projection."""
    if joined is None:
        return [x for own, widths in inputs for x in _split(own(inputs_BTD), widths, 2)]
    return joined(inputs_BTD, [width for _, widths in inputs for width in widths])


class RMSNorm(nnx.Module):
    def __init__(self, declare: Declare, width: int, epsilon: float, offset: float) -> None:
        self.weight = declare((width,), (None,))
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, inputs_D: jax.Array) -> jax.Array:
        # With an axis of one pack, a CPU would take eight times as long over the gradient's sums.
        exact_D = jax.lax.collapse(inputs_D, 0, 2).astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.square(exact_D).mean(-1, keepdims=True) + self.epsilon)
        weight_D = self.weight[...].astype(jnp.float32) + self.offset
        return (exact_D * scale * weight_D).astype(inputs_D.dtype).reshape(inputs_D.shape)


def norm(declare: Declare, model: Architecture, width: int) -> RMSNorm:
    return RMSNorm(declare, width, model.norm_epsilon, model.norm_offset)


class MLP(nnx.Module):
    def __init__(self, declare: Declare, model: Architecture, width: int) -> None:
        self.width, self.activation, shape = width, model.activation, (width, model.width)
        self.gate_proj = Linear(declare, shape, ("mlp", "width"), model.mlp_bias)
        self.up_proj = Linear(declare, shape, ("mlp", "width"), model.mlp_bias)
        self.down_proj = Linear(declare, shape[::-1], ("width", "mlp"), model.mlp_bias)

    def inputs(self) -> Inputs:
        return [(self.gate_proj, (self.width,)), (self.up_proj, (self.width,))]

    def __call__(self, hidden_BTD: jax.Array, joined: Joined | None) -> jax.Array:
        gate, up = project(hidden_BTD, self.inputs(), joined)
        gated = ACTIVATIONS[self.activation](gate) * up
        return self.down_proj(sharding.constrain(gated, "rows", None, "mlp"))

"""The parts of a decoder layer. Attributes carry Hugging Face's names, and weights its layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from opd_jax import sharding
from opd_jax.models import rope
from opd_jax.models.architecture import Architecture
from opd_jax.ops import linear

# Declares a weight from its shape and its logical axes.
Declare = Callable[[tuple[int, ...], sharding.Axes], nnx.Param]
# Takes queries [B, T, Q, H], keys and values [B, N, T, H]. Returns the output, and what to keep.
Attend = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]
Angles = tuple[jax.Array, jax.Array]


class Linear(nnx.Module):
    """Computes in its input's dtype. The weight is [outputs, inputs]."""

    def __init__(
        self, declare: Declare, shape: tuple[int, int], axes: sharding.Axes, bias: bool = False
    ) -> None:
        self.weight = declare(shape, axes)
        self.bias = declare(shape[:1], axes[:1]) if bias else None

    def __call__(self, inputs_BTD: jax.Array, result_dtype: jnp.dtype | None = None) -> jax.Array:
        weight = self.weight[...].astype(inputs_BTD.dtype)
        outputs = linear.project(inputs_BTD, weight, result_dtype or inputs_BTD.dtype)
        return outputs if self.bias is None else outputs + self.bias[...].astype(outputs.dtype)


class JoinedLinear(NamedTuple):
    """Projections of one input are one product. Each shard of the outputs has its part of each."""

    weight_ZOD: jax.Array
    bias_ZO: jax.Array | None

    @classmethod
    def of(cls, *parts: nnx.Module) -> "JoinedLinear | None":
        """Returns None for projections that have adapters, are in int8, or do not split evenly."""
        shards = mesh.shape["tensor"] if (mesh := sharding.current()) else 1
        if any(type(part) is not Linear or len(part.weight[...]) % shards for part in parts):
            return None

        def joined(name: str) -> jax.Array:
            arrays = [getattr(part, name)[...] for part in parts]
            by_shard = [x.reshape(shards, -1, *x.shape[1:]) for x in arrays]
            return sharding.constrain(jnp.concatenate(by_shard, 1), "heads")

        return cls(
            joined("weight"), None if getattr(parts[0], "bias", None) is None else joined("bias")
        )

    def __call__(self, inputs_BTD: jax.Array, widths: list[int]) -> list[jax.Array]:
        shards, dtype = len(self.weight_ZOD), inputs_BTD.dtype
        outputs = linear.project(inputs_BTD, jax.lax.collapse(self.weight_ZOD, 0, 2), dtype)
        outputs_BTZO = outputs.reshape(*outputs.shape[:2], shards, -1)
        if self.bias_ZO is not None:
            outputs_BTZO += self.bias_ZO.astype(dtype)
        parts = jax.lax.split(outputs_BTZO, [width // shards for width in widths], axis=3)
        return [jax.lax.collapse(part, 2, 4) for part in parts]


def _project(
    inputs_BTD: jax.Array, parts: list[Linear], joined: JoinedLinear | None
) -> list[jax.Array]:
    if joined is None:
        return [part(inputs_BTD) for part in parts]
    return joined(inputs_BTD, [len(part.weight[...]) for part in parts])


class Joined(NamedTuple):
    """A pass of decoding is bound by its number of products, so a layer's five become two."""

    qkv: JoinedLinear | None = None
    gate_up: JoinedLinear | None = None

    @classmethod
    def of(cls, layer: "Layer") -> "Joined":
        attention, mlp = layer.self_attn, layer.mlp
        return cls(
            JoinedLinear.of(attention.q_proj, attention.k_proj, attention.v_proj),
            JoinedLinear.of(mlp.gate_proj, mlp.up_proj),
        )


_APART = Joined()


class RMSNorm(nnx.Module):
    def __init__(self, declare: Declare, width: int, epsilon: float) -> None:
        self.weight = declare((width,), (None,))
        self.epsilon = epsilon

    def __call__(self, inputs_D: jax.Array) -> jax.Array:
        # With an axis of one pack, a CPU would take eight times as long over the gradient's sums.
        exact_D = jax.lax.collapse(inputs_D, 0, 2).astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.square(exact_D).mean(-1, keepdims=True) + self.epsilon)
        return (exact_D * scale * self.weight[...]).astype(inputs_D.dtype).reshape(inputs_D.shape)


class Attention(nnx.Module):
    def __init__(self, declare: Declare, model: Architecture) -> None:
        self.head_width = model.head_width
        queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
        self.q_proj = Linear(declare, (queries, model.width), ("heads", "width"), model.qkv_bias)
        self.k_proj = Linear(declare, (keys, model.width), ("heads", "width"), model.qkv_bias)
        self.v_proj = Linear(declare, (keys, model.width), ("heads", "width"), model.qkv_bias)
        self.o_proj = Linear(declare, (model.width, queries), ("width", "heads"), model.output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(declare, model.head_width, model.norm_epsilon) if model.qk_norm else None
            for _ in range(2)
        )

    def __call__(
        self, hidden_BTD: jax.Array, angles: Angles, attend: Attend, joined: JoinedLinear | None
    ) -> tuple[jax.Array, Any]:
        queries, keys, values = _project(
            hidden_BTD, [self.q_proj, self.k_proj, self.v_proj], joined
        )

        def heads(projected: jax.Array, norm: RMSNorm | None = None) -> jax.Array:
            split_BTNH = projected.reshape(*hidden_BTD.shape[:2], -1, self.head_width)
            split_BTNH = sharding.constrain(split_BTNH, "rows", None, "heads")
            return split_BTNH if norm is None else norm(split_BTNH)

        # Rope also scales the queries, in float32, so that they are rounded only once.
        scaling = jax.tree.map(lambda x: x * self.head_width**-0.5, angles)
        mixed_BTQH, kept = attend(
            rope.rotate(heads(queries, self.q_norm), scaling),
            rope.rotate(heads(keys, self.k_norm), angles).swapaxes(1, 2),
            heads(values).swapaxes(1, 2),
        )
        return self.o_proj(mixed_BTQH.reshape(*hidden_BTD.shape[:2], -1)), kept


class MLP(nnx.Module):
    def __init__(self, declare: Declare, model: Architecture) -> None:
        shape = (model.mlp_width, model.width)
        self.gate_proj = Linear(declare, shape, ("mlp", "width"), model.mlp_bias)
        self.up_proj = Linear(declare, shape, ("mlp", "width"), model.mlp_bias)
        self.down_proj = Linear(declare, shape[::-1], ("width", "mlp"), model.mlp_bias)

    def __call__(self, hidden_BTD: jax.Array, joined: JoinedLinear | None) -> jax.Array:
        gate, up = _project(hidden_BTD, [self.gate_proj, self.up_proj], joined)
        gated = jax.nn.silu(gate) * up
        return self.down_proj(sharding.constrain(gated, "rows", None, "mlp"))


class Layer(nnx.Module):
    def __init__(self, declare: Declare, model: Architecture) -> None:
        self.input_layernorm = RMSNorm(declare, model.width, model.norm_epsilon)
        self.self_attn = Attention(declare, model)
        self.post_attention_layernorm = RMSNorm(declare, model.width, model.norm_epsilon)
        self.mlp = MLP(declare, model)

    def __call__(
        self, hidden_BTD: jax.Array, angles: Angles, attend: Attend, joined: Joined = _APART
    ) -> tuple[jax.Array, Any]:
        attended_BTD, kept = self.self_attn(
            self.input_layernorm(hidden_BTD), angles, attend, joined.qkv
        )
        hidden_BTD = sharding.constrain(hidden_BTD + attended_BTD, "rows")
        hidden_BTD += self.mlp(self.post_attention_layernorm(hidden_BTD), joined.gate_up)
        return sharding.constrain(hidden_BTD, "rows"), kept

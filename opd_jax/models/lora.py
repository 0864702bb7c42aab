"""Low-rank adapters. A decoder that has them is used like any other, and only they are trained."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from opd_jax.config import schema
from opd_jax.errors import UserError
from opd_jax.models import weights
from opd_jax.models.decoder import Decoder
from opd_jax.models.layers import KEPT, Linear
from opd_jax.ops import linear

Tree = TypeVar("Tree")
# The whole decoder, or its adapters by name.
Trainable = Any

_INITIAL_STREAM = 3
# DeltaNet's projections get adapters with those of attention that do the same job.
_COUNTERPARTS = {
    "in_proj_qkv": {"q_proj", "k_proj", "v_proj"},
    "in_proj_z": {"q_proj"},
    "out_proj": {"o_proj"},
}


class Adapted(nnx.Module):
    """`base(x) + scale * x A' B'`, with A [rank, inputs] and B [outputs, rank], as in peft."""

    def __init__(self, base: Linear, settings: schema.Lora) -> None:
        (shape,), axes = [x.shape for x in jax.tree.leaves(base.weight)], base.weight.axes
        layers, outputs, inputs = shape
        self.base, self.scale = base, settings.alpha / settings.rank
        self.lora_A = _declared((layers, settings.rank, inputs), (None, None, axes[2]))
        self.lora_B = _declared((layers, outputs, settings.rank), (None, axes[1], None))

    def __call__(self, inputs_BTD: jax.Array) -> jax.Array:
        dtype = inputs_BTD.dtype
        low_BTR = linear.project(inputs_BTD, self.lora_A[...].astype(dtype), dtype) * self.scale

        def total(result: Any) -> jax.Array:
            change_BTO = linear.project(low_BTR, self.lora_B[...].astype(dtype), result)
            return (self.base(inputs_BTD, result) + change_BTO).astype(dtype)

        if dtype == jnp.float32:
            return total(dtype)
        # Added to a result that is already rounded, a small change would be rounded away. The
        # backward pass has no such need, and would be slower in float32.
        return checkpoint_name(_with_gradient_of(total(jnp.float32), total(dtype)), KEPT)


@jax.custom_jvp
def _with_gradient_of(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


_with_gradient_of.defjvp(lambda values, tangents: (values[0], tangents[1]))


def _declared(shape: tuple[int, ...], axes: tuple[str | None, ...]) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes)


def _is_adapted(node: Any) -> bool:
    return isinstance(node, Adapted)


def adapters(model: Decoder) -> dict[str, Adapted]:
    """By the name of the projection, such as `layers.mlp.up_proj`."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=_is_adapted)
    return {weights.name_of(path): node for path, node in nodes if _is_adapted(node)}


def attach(model: Decoder, settings: schema.Lora, mesh: Mesh | None = None) -> Decoder:
    """With abstract adapters, placed on `mesh` if one is given. Rank 0 adds none.

    Routed experts get none.
    """

    def adapt(path: Any, node: Any) -> Any:
        owner, _, name = weights.name_of(path).rpartition(".")
        is_named = _COUNTERPARTS.get(name, {name}) & set(settings.targets)
        is_target = is_named and not owner.endswith(".experts")
        return Adapted(node, settings) if is_target else node

    if not settings.rank:
        return model
    model = jax.tree.map_with_path(adapt, model, is_leaf=lambda node: isinstance(node, Linear))
    if not adapters(model):
        raise UserError(
            f"lora.targets names only {', '.join(settings.targets)}, and the student has those "
            "only in its routed experts, which get no adapters. Add attention's, such as q_proj."
        )
    return with_trainable(model, weights.placed(trainable(model), mesh)) if mesh else model


def start(model: Decoder, settings: schema.Lora, mesh: Mesh, seed: int) -> Decoder:
    """With new adapters, which change nothing yet: B is zero, and A uniform as in peft."""
    if not settings.rank:
        return model
    generator = np.random.default_rng([seed, _INITIAL_STREAM])

    def drawn(name: str, weight: jax.ShapeDtypeStruct) -> jax.Array:
        bound = weight.shape[-1] ** -0.5 * name.endswith("lora_A")
        values = generator.uniform(-bound, bound, weight.shape).astype(np.float32)
        return jax.make_array_from_callback(weight.shape, weight.sharding, values.__getitem__)

    model = attach(model, settings, mesh)
    return with_trainable(model, weights.map_named(drawn, trainable(model)))


def trainable(model: Decoder) -> Trainable:
    own = {
        f"{name}.{part}": getattr(adapter, part)
        for name, adapter in adapters(model).items()
        for part in ("lora_A", "lora_B")
    }
    return own or model


def with_trainable(model: Decoder, new: Trainable) -> Decoder:
    if isinstance(new, Decoder):
        return new
    values = weights.by_name(new)
    return weights.map_named(values.get, model)


def base(model: Tree) -> Tree:
    """Without its adapters. The weights are the same arrays."""
    return jax.tree.map(lambda x: x.base if _is_adapted(x) else x, model, is_leaf=_is_adapted)

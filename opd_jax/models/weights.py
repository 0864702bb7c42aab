"""This names a decoder's weights, places them on the mesh, and tells broken ones by size."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from opd_jax import hosts, sharding
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder, stack_names

Tree = TypeVar("Tree")

# Trained models stay far below this, and near it a layer overflows float32.
LARGEST_SOUND = 1e6


def _is_param(node: Any) -> bool:
    return isinstance(node, nnx.Param)


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Any) -> dict[str, Any]:
    """Returns the leaves of a tree of decoders, under names like `layers.mlp.up_proj.weight`."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_is_param)
    return {name_of(path): jax.tree.leaves(node)[0] for path, node in nodes}


def map_named(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    """Replaces each leaf by `function(name, leaf)`."""
    values = [function(name, leaf) for name, leaf in by_name(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), values)


def map_with_axes(function: Callable[[Any, sharding.Axes], Any], tree: Tree) -> Tree:
    """Replaces each weight by `function(weight, its logical axes)`."""

    def replace(param: Any) -> Any:
        return jax.tree.map(lambda weight: function(weight, param.axes), param)

    return jax.tree.map(replace, tree, is_leaf=_is_param)


def abstract(architecture: Architecture, mesh: Mesh, dtype: Any = jnp.float32) -> Decoder:
    """Returns a decoder of shapes, each with its training sharding."""
    return placed(Decoder(architecture), mesh, dtype)


def placed(shapes: Tree, mesh: Mesh, dtype: Any = jnp.float32) -> Tree:
    def place_one(weight: jax.ShapeDtypeStruct, axes: sharding.Axes) -> jax.ShapeDtypeStruct:
        place = NamedSharding(mesh, sharding.partition(mesh, weight.shape, axes))
        return jax.ShapeDtypeStruct(weight.shape, dtype, sharding=place)

    return map_with_axes(place_one, shapes)


def free(tree: Any) -> None:
    """Gives its arrays' memory back now, whatever still refers to them."""
    for array in jax.tree.leaves(tree):
        if not array.is_deleted():
            array.delete()


def is_stacked(name: str) -> bool:
    return name.startswith("layers")


def hugging_face_names(name: str, model: Architecture) -> list[str]:
    """Names the tensors that make up one of our weights: one for each layer, if it is stacked."""
    if not is_stacked(name):
        return [name if name.startswith("lm_head.") else f"model.{name}"]
    stack, _, rest = name.partition(".")
    layers = [*model.kinds.values()][stack_names(model).index(stack)]
    return [f"model.layers.{index}.{rest}" for index in layers]


def largest_values(tree: Any) -> dict[str, float]:
    """Returns the largest absolute value in each array, or infinity if one is not finite."""
    sizes = hosts.interruptible(lambda: jax.device_get(_largest(by_name(tree), False)))
    return {name: float(size) for name, size in sizes.items()}


def unsound_tensor(name: str, weight: jax.Array, model: Architecture) -> str:
    """Names the stored tensor of this weight that no sound model has, if there is one."""
    size_L = hosts.interruptible(lambda: np.asarray(_largest(weight, is_stacked(name))))
    if (size := float(size_L.max())) <= LARGEST_SOUND:
        return ""
    tensor = hugging_face_names(name, model)[size_L.argmax()]
    return f"{tensor} holds " + (f"{size:.3g}" if math.isfinite(size) else "NaN or infinity")


@functools.partial(jax.jit, static_argnums=1)
def _largest(tree: Any, by_layer: bool) -> Any:
    def largest(array: jax.Array) -> jax.Array:
        # Not every device's maximum passes a NaN on.
        sizes = jnp.where(jnp.isnan(array), jnp.inf, jnp.abs(array))
        return sizes.max(tuple(range(by_layer, array.ndim))).astype(jnp.float32)

    return jax.tree.map(largest, tree)

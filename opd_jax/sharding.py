"""One (data, fsdp, tensor) mesh, and the tables that map logical axes onto it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from opd_jax.config import schema
from opd_jax.errors import UserError

Axes = tuple[str | None, ...]
Rules = Mapping[str, tuple[str, ...]]

AXES = ("data", "fsdp", "tensor")
TRAINING: Rules = {
    "rows": ("data", "fsdp"),
    # For work on whole rows that no weight takes part in.
    "whole_rows": AXES,
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
}
# For weights that a loop reads again and again, as decoding does: gather over fsdp once, before it.
DECODING: Rules = {**TRAINING, "width": ()}


def mesh_sizes(settings: schema.Mesh, devices: int) -> dict[str, int]:
    sizes = {"data": settings.data, "fsdp": settings.fsdp, "tensor": settings.tensor}
    asked = ", ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
    open_axes = [axis for axis, size in sizes.items() if size == -1]
    if len(open_axes) > 1:
        raise UserError(f"Only one mesh axis may be -1, but the config has {asked}. Set the other.")
    if open_axes:
        sizes[open_axes[0]] = devices // -math.prod(sizes.values())
    if math.prod(sizes.values()) != devices:
        raise UserError(
            f"The mesh ({asked}) does not match the {devices} device(s) here. "
            f"Choose sizes whose product is {devices}."
        )
    return sizes


def slice_count(devices: Sequence[jax.Device]) -> int:
    """How many TPU slices the devices form. Only a slower network joins two of them."""
    if devices[0].platform != "tpu":
        return 1
    return len({getattr(device, "slice_index", 0) for device in devices})


def sizes_on_slices(settings: schema.Mesh, devices: int, slices: int) -> dict[str, int]:
    """`mesh_sizes`, with the data axis across the slices: it talks least."""
    if settings.data == 1 and -1 in (settings.fsdp, settings.tensor):
        settings = dataclasses.replace(settings, data=slices)
    sizes = mesh_sizes(settings, devices)
    if sizes["data"] % slices:
        raise UserError(
            f"mesh.data is {sizes['data']}, but it has to span the {slices} slices. "
            f"Set it to a multiple of {slices}."
        )
    return sizes


def make_mesh(settings: schema.Mesh, devices: Sequence[jax.Device]) -> Mesh:
    slices = slice_count(devices)
    data, fsdp, tensor = sizes_on_slices(settings, len(devices), slices).values()
    if slices == 1:
        grid = mesh_utils.create_device_mesh(
            (data, fsdp, tensor), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_hybrid_device_mesh(
            (data // slices, fsdp, tensor), (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * len(AXES))


def decoding_sizes(sizes: Mapping[str, int], tensor: int) -> dict[str, int]:
    """The same devices with another tensor degree. 0 keeps the mesh's own."""
    within_replica, tensor = sizes["fsdp"] * sizes["tensor"], tensor or sizes["tensor"]
    if within_replica % tensor:
        raise UserError(
            f"rollout.tensor is {tensor}, which does not divide the {within_replica} device(s) of "
            "mesh.fsdp x mesh.tensor. Choose a divisor, or 0 to have one chosen."
        )
    return {"data": sizes["data"], "fsdp": within_replica // tensor, "tensor": tensor}


def for_decoding(tensor: int) -> contextlib.AbstractContextManager[Any]:
    """Inside a traced function, makes the mesh of `decoding_sizes` the current one."""
    if (mesh := current()) is None:
        return contextlib.nullcontext()
    sizes = tuple(decoding_sizes(mesh.shape, tensor).values())
    regrouped = AbstractMesh(sizes, AXES, mesh.axis_types, abstract_device=mesh.abstract_device)
    return jax.sharding.use_abstract_mesh(regrouped)


def current() -> AbstractMesh | None:
    """The mesh that is set, if it is one of ours and has anything left to split."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.axis_names == AXES and mesh.size > 1 and mesh.are_all_axes_auto else None


def platform() -> str:
    """What the code is traced for, which for `plan` is not what it runs on."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def is_at_hand() -> bool:
    """Says whether the code is traced for this process's own devices, as it is not in `plan`."""
    return platform() == jax.default_backend()


def partition(
    mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes, rules: Rules = TRAINING
) -> PartitionSpec:
    """Shards the leading dimensions by `axes`. A mesh axis that does not divide one is left out."""
    spec = []
    for size, axis in zip(shape, axes, strict=False):
        used: list[str] = []
        for mesh_axis in rules[axis] if axis else ():
            if size % math.prod(mesh.shape[name] for name in (*used, mesh_axis)) == 0:
                used.append(mesh_axis)
        spec.append(tuple(used) or None)
    return PartitionSpec(*spec)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Places values that every host has. `device_put` would compare them in collectives."""
    place = replicated(mesh)
    if not mesh.is_multi_process:
        return jax.device_put(tree, place)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_callback(
            np.shape(leaf), place, lambda _: np.asarray(leaf)
        ),
        tree,
    )


def constrain(array: jax.Array, *axes: str | None, rules: Rules = TRAINING) -> jax.Array:
    """Pins an array's layout on the current mesh. Does nothing outside of one."""
    if (mesh := current()) is None:
        return array
    return jax.lax.with_sharding_constraint(array, partition(mesh, array.shape, axes, rules))


def everywhere(tree: Any) -> Any:
    """Gives every device of the current mesh all of these arrays."""
    return jax.tree.map(constrain, tree)


def by_shard(function: Callable[..., Any], *shared: Any, axis: str = "rows") -> Callable[..., Any]:
    """Runs `function(*shared, *arrays)` on each shard's own rows of the arrays and the results."""

    def on_shards(*arrays: Any) -> Any:
        if (mesh := current()) is None:
            return function(*shared, *arrays)
        own = partition(mesh, jax.tree.leaves(arrays)[0].shape, (axis,))
        places = (jax.P(),) * len(shared) + (own,) * len(arrays)
        return jax.shard_map(function, in_specs=places, out_specs=own, check_vma=False)(
            *shared, *arrays
        )

    return on_shards


def pool(count: int, heads: int, shape: Sequence[int], dtype: Any) -> jax.Array:
    """Returns zeros that are [count, its own heads, *shape] on each device.

    The devices' parts lie end to end on the first axis, whatever the mesh's shape.
    """
    devices, tensor = (mesh.size, mesh.shape["tensor"]) if (mesh := current()) else (1, 1)
    own_heads = heads if heads % tensor else heads // tensor
    return constrain(jax.numpy.zeros((devices * count, own_heads, *shape), dtype), "whole_rows")


def into_pools(function: Callable[..., Any], heads: int) -> Callable[..., Any]:
    """Runs `function(pools, sources_LPN, places_Z)` on each device's own pools, heads and shard."""
    if (mesh := current()) is None:
        return function
    rows, own = partition(mesh, (row_shards(), heads), ("rows", "heads"))
    places = jax.P(AXES), jax.P(None, None, own), jax.P(rows)
    return jax.shard_map(function, in_specs=places, out_specs=jax.P(AXES), check_vma=False)


def row_shards() -> int:
    """Into how many parts the current mesh splits a batch."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape.get(axis, 1) for axis in TRAINING["rows"])

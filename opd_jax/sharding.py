"""One (data, fsdp, tensor) mesh, and the tables that map logical axes onto it."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from opd_jax.config import schema
from opd_jax.errors import UserError

Axes = tuple[str | None, ...]
Rules = Mapping[str, tuple[str, ...]]

TRAINING: Rules = {
    "rows": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocabulary": ("tensor",),
}
# For weights that a loop reads again and again, as decoding does: gather over fsdp once, before it.
RESIDENT: Rules = {**TRAINING, "width": ()}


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


def make_mesh(settings: schema.Mesh, devices: Sequence[jax.Device]) -> Mesh:
    sizes = mesh_sizes(settings, len(devices))
    automatic = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), automatic, devices=devices)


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


def constrain(array: jax.Array, *axes: str | None, rules: Rules = TRAINING) -> jax.Array:
    """Pins an array's layout on the current mesh. Does nothing outside of one."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, partition(mesh, array.shape, axes, rules))


def row_shards() -> int:
    """Into how many parts the current mesh splits a batch."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape.get(axis, 1) for axis in TRAINING["rows"])

"""Refuses a run that cannot fit the machine, before anything large is downloaded."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import AbstractMesh

from opd_jax import sharding
from opd_jax.config import files, schema, validation
from opd_jax.errors import UserError
from opd_jax.models import weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.planning import shapes
from opd_jax.rollout import sampler
from opd_jax.step import microbatches, precision


def least_bytes_per_device(settings: schema.Settings, devices: int, compute_bytes: int) -> float:
    """A lower bound: what is always held, plus the largest arrays of the hungriest phase."""
    sizes = sharding.mesh_sizes(settings.mesh, devices)
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    student, teacher = (
        shapes.of_model(settings.student.model),
        shapes.of_model(settings.teacher.model),
    )
    rollout, train = settings.rollout, settings.train
    shards, length = sizes["data"] * sizes["fsdp"], rollout.max_new_tokens

    float32_student = 4 * _weights_per_device(student, mesh, sharding.TRAINING)
    # The weights, Adam's two moments, and a teacher that is stored in 16 bits.
    held = 3 * float32_student + 2 * _weights_per_device(teacher, mesh, sharding.TRAINING)

    slots = sampler.slot_count(rollout, rollout.rows, shards) // shards
    cache = slots * length * 2 * student.layers * student.kv_heads * student.head_width
    resident = _weights_per_device(student, mesh, sharding.RESIDENT)
    sampling = compute_bytes * (resident + cache / sizes["tensor"])

    update_rows = rollout.rows // train.updates_per_rollout
    tokens = length * microbatches.rows_per_shard(
        update_rows, length, train.microbatch_tokens, shards
    )
    kept_per_layer = student.width + (0 if train.remat else 3 * student.mlp_width / sizes["tensor"])
    updating = float32_student + compute_bytes * tokens * student.layers * kept_per_layer
    return held + max(sampling, updating)


def _weights_per_device(model: Architecture, mesh: AbstractMesh, rules: sharding.Rules) -> int:
    def shard_size(weight: Any, axes: sharding.Axes) -> int:
        place = jax.NamedSharding(mesh, sharding.partition(mesh, weight.shape, axes, rules))
        return math.prod(place.shard_shape(weight.shape))

    return sum(jax.tree.leaves(weights.map_with_axes(shard_size, Decoder(model))))


def bytes_per_device(devices: Sequence[jax.Device]) -> float:
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    if limit:
        return limit
    host_bytes = psutil.virtual_memory().total
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.is_file() and (text := container_limit.read_text().strip()).isdigit():
        host_bytes = min(host_bytes, int(text))
    return host_bytes / len(devices)


def require_fit(settings: schema.Settings, devices: Sequence[jax.Device]) -> None:
    available = bytes_per_device(devices)

    def needed(candidate: schema.Settings) -> float:
        dtype = precision.compute_dtype(candidate.precision, devices[0])
        return least_bytes_per_device(candidate, len(devices), dtype.itemsize)

    if not settings.mesh.check_memory or (least := needed(settings)) <= available:
        return
    fix = (
        "Choose smaller models or more devices, lower rollout.slots, rollout.max_new_tokens or "
        "train.microbatch_tokens, or set train.remat=True."
    )
    path, current = files.split(settings.origin)
    presets = [preset for preset in files.presets(path) if preset != current] if path else []
    # On a CPU, time runs out long before memory does, so the smallest preset comes first.
    for preset in reversed(presets) if devices[0].platform == "cpu" else presets:
        if needed(validation.resolve(files.load_config(f"{path}:{preset}"))) <= available:
            fix = f"The preset --config={path}:{preset} fits. Otherwise: {fix[0].lower()}{fix[1:]}"
            break
    raise UserError(
        f"This machine is too small for the config: it needs at least {least / 1e9:.1f} GB of memory "
        f"a device, and there are {len(devices)} x {available / 1e9:.1f} GB "
        f"({devices[0].device_kind}). {fix}"
    )

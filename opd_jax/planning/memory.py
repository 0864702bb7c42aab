"""Refuses a run that cannot fit the machine, before anything large is downloaded.

A refusal must be certain, so this counts only the arrays that are sure to exist. `footprint.py`
estimates the whole peak, and the two share their counts of the weights, the cache and the packs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import files, schema, validation
from opd_jax.errors import UserError, first_line
from opd_jax.models.architecture import Architecture
from opd_jax.ops.backends import compute_dtype
from opd_jax.planning import chips, counts, footprint, shapes
from opd_jax.planning.footprint import weights_per_device

# A preset is recommended only if it has this much room above its lower bound.
_HEADROOM = 1.2
_ADVICE = (
    "smaller models or more devices; lora.rank; train.remat=True; a higher rollout.tensor or "
    "mesh.tensor; or a lower rollout.cache_share, rollout.slots, "
    "rollout.max_new_tokens, train.microbatch_tokens, data.max_prompt_tokens or eval.batch_size."
)


def least_bytes_per_device(
    settings: schema.Settings, devices: int, compute_bytes: int, prompt_tokens: int = 0
) -> float:
    """Returns a lower bound: what is always held, plus the hungriest phase's largest arrays."""
    sizes = sharding.mesh_sizes(settings.mesh, devices)
    decoding = sharding.decoding_sizes(sizes, settings.rollout.tensor)
    student = shapes.of_model(settings.student.model)
    teacher = shapes.of_model(settings.teacher.model or settings.student.model)
    rollout, train = settings.rollout, settings.train
    job = footprint.Job(student, teacher, prompt_tokens, compute_bytes, "cpu", devices, 0)
    method = job.method(settings)

    held = sum(footprint.held_weights(settings, student, teacher, sizes).values())

    # With a CPU's pages, which are the smallest.
    room = footprint.room(rollout, prompt_tokens, devices // decoding["tensor"], "cpu")
    itemsize = 1 if settings.precision.int8_cache else compute_bytes
    cache = counts.state_bytes(student, room, itemsize, decoding["tensor"])
    sampling = compute_bytes * weights_per_device(student, decoding, decoding_layout=True) + cache
    sampling *= "student" in method.samplers

    tokens = footprint.pack_lengths(settings, job, method)[0]
    products = 2 * counts.over_layers(student, student.active_mlp_width) / sizes["tensor"]
    kept = student.layers * student.width + (0 if train.remat else products)
    gradients = 4 * footprint.trained_per_device(student, sizes, settings.lora)
    updating = gradients + compute_bytes * tokens * kept
    return held + max(sampling, updating)


def require_fit(
    settings: schema.Settings, devices: Sequence[jax.Device], prompt_tokens: int = 0
) -> None:
    """`prompt_tokens` is the length of the longest prompt, once that is known."""
    available = chips.bytes_per_device(devices)

    def needed(candidate: schema.Settings, prompt_tokens: int) -> float:
        dtype = compute_dtype(candidate.precision, devices[0])
        return least_bytes_per_device(candidate, len(devices), dtype.itemsize, prompt_tokens)

    if not settings.mesh.check_memory or (least := needed(settings, prompt_tokens)) <= available:
        return
    path, current = files.split(settings.origin)
    sizes, parts = files.presets(path) if path else (), current.split(",")
    ablations = [part for part in parts if part and part not in sizes]
    presets = [",".join([size, *ablations]) for size in sizes if size not in parts]
    # On a CPU, time runs out long before memory does, so the smallest preset comes first.
    for preset in reversed(presets) if devices[0].platform == "cpu" else presets:
        candidate = validation.resolve(files.load_config(f"{path}:{preset}"))
        tasks = validation.by_task(candidate).values()
        if _HEADROOM * max(needed(t, t.data.max_prompt_tokens) for t in tasks) <= available:
            raise _too_small(least, devices, f"The preset --config={path}:{preset} fits. Or use")
    raise _too_small(least, devices)


def require_sampling_fits(
    model: Architecture, mesh: Mesh, decoding_tensor: int, dtype: jnp.dtype
) -> None:
    """Checks one model alone, for which a lower bound is its weights as they decode."""
    sizes, devices = sharding.decoding_sizes(mesh.shape, decoding_tensor), list(mesh.devices.flat)
    least = dtype.itemsize * weights_per_device(model, sizes, decoding_layout=True)
    if least > chips.bytes_per_device(devices):
        raise _too_small(least, devices)


def require_program_fits(compiled: Any, devices: Sequence[jax.Device]) -> None:
    """An accelerator reports that it is out of memory. On a CPU the process would be killed."""
    if devices[0].platform == "cpu" and (account := compiled.memory_analysis()):
        needed = account.argument_size_in_bytes + account.temp_size_in_bytes
        if needed > chips.bytes_per_device(devices):
            raise _too_small(needed, devices)


def _too_small(needed: float, devices: Sequence[jax.Device], lead: str = "Use") -> UserError:
    return UserError(
        f"This machine is too small for the config: it needs at least {needed / 1e9:.1f} GB of "
        f"memory a device, and has {len(devices)} x {chips.bytes_per_device(devices) / 1e9:.1f} GB "
        f"({devices[0].device_kind}). {lead} {_ADVICE}"
    )


def is_exhaustion(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_exhaustion(error):
            raise
        raise UserError(f"Out of memory ({first_line(error)}). Use {_ADVICE}") from error

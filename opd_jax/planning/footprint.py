"""What a step is likely to hold on a device, from its shapes alone.

Quick enough to try hundreds of layouts. `memory.py` has a lower bound, and `plan` the compiler's
own account.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import recipe
from opd_jax.rollout import sampler
from opd_jax.step import microbatches, turns


@dataclasses.dataclass(frozen=True)
class Job:
    """What a layout cannot change."""

    student: Architecture
    teacher: Architecture
    prompt_tokens: int
    compute_bytes: int
    platform: str
    devices: int
    bytes_per_device: float
    slices: int = 1
    # The widest tensor parallelism to choose.
    most_tensor: int = 8
    # Other tasks', which stay on the devices.
    idle_teachers: tuple[Architecture, ...] = ()

    def mesh_sizes(self, settings: schema.Settings) -> dict[str, int]:
        return sharding.sizes_on_slices(settings.mesh, self.devices, self.slices)


class Footprint(NamedTuple):
    """Bytes by part. The phases follow each other, and share their memory."""

    held: dict[str, float]
    phases: dict[str, dict[str, float]]

    @property
    def peak(self) -> float:
        return sum(self.held.values()) + max(sum(parts.values()) for parts in self.phases.values())


def cache_width(model: Architecture) -> int:
    """The keys and values of one token."""
    return 2 * model.layers * model.kv_heads * model.head_width


def weights_per_device(
    model: Architecture, sizes: Mapping[str, int], resident: bool = False
) -> int:
    return _weights_per_device(model, tuple(sizes.values()), resident)


@functools.cache
def _weights_per_device(model: Architecture, sizes: tuple[int, ...], resident: bool) -> int:
    mesh = AbstractMesh(sizes, sharding.AXES)
    rules = sharding.RESIDENT if resident else sharding.TRAINING

    def shard_size(weight: Any, axes: sharding.Axes) -> int:
        place = jax.NamedSharding(mesh, sharding.partition(mesh, weight.shape, axes, rules))
        return math.prod(place.shard_shape(weight.shape))

    return sum(jax.tree.leaves(weights.map_with_axes(shard_size, Decoder(model))))


def _cache_bytes(model: Architecture, job: Job, tokens: float, tensor: int) -> float:
    split = tensor if model.kv_heads % tensor == 0 else 1
    return job.compute_bytes * tokens * cache_width(model) / split


def _prompt_tokens(job: Job, prompts: int, sizes: Mapping[str, int]) -> int:
    return job.prompt_tokens * math.ceil(prompts * sizes["tensor"] / job.devices)


def _layer_bytes(model: Architecture, job: Job, tokens: int, tensor: int) -> float:
    """The arrays of one layer's forward pass."""
    return job.compute_bytes * tokens * (3 * model.mlp_width / tensor + 4 * model.width)


def estimate(settings: schema.Settings, job: Job) -> Footprint:
    sizes = job.mesh_sizes(settings)
    float32_student = 4 * weights_per_device(job.student, sizes)
    held = {
        "student": float32_student,
        "optimiser": 2 * float32_student,
        "teacher": 2.0 * weights_per_device(job.teacher, sizes),
    }
    if job.idle_teachers:
        held["idle teachers"] = sum(2 * weights_per_device(t, sizes) for t in job.idle_teachers)
    rollout, score = _rollout(settings, job), _score(settings, job)
    update = _update(settings, job)
    if settings.environment.name or recipe.from_settings(settings.objective).needs_both_heads:
        update["teacher's head"] = score["head"]  # It scores inside the update.
    return Footprint(held, {"rollout": rollout, "score": score, "update": update})


def _rollout(settings: schema.Settings, job: Job) -> dict[str, float]:
    model, rollout, training = job.student, settings.rollout, job.mesh_sizes(settings)
    sizes = sharding.decoding_sizes(training, rollout.tensor)
    tensor, shards = sizes["tensor"], job.devices // sizes["tensor"]
    slots = sampler.slot_count(rollout, rollout.rows, shards) // shards
    length = job.prompt_tokens + rollout.max_new_tokens
    padding = 1.0
    if job.platform == "tpu" and job.compute_bytes == 2 and settings.mesh.attention != "plain":
        from opd_jax.ops import paged_cache  # Pallas takes a second to import.

        padding = math.prod(paged_cache.shape(1, 1, 1, length, model.head_width))
        padding /= length * model.head_width
    prompts = rollout.rows if settings.environment.name else rollout.prompts
    prompt_tokens = _prompt_tokens(job, prompts, training)
    moving = model.vocabulary + model.layers * model.mlp_width / tensor if job.devices > 1 else 0
    return {
        "weights for decoding": job.compute_bytes * weights_per_device(model, sizes, resident=True),
        "cache": padding * _cache_bytes(model, job, slots * length, tensor),
        "prompts": _cache_bytes(model, job, 2 * prompt_tokens, training["tensor"]),
        "weights in transit": job.compute_bytes * moving * model.width,
    }


def _tokens_at_once(settings: schema.Settings, job: Job, parts: int) -> tuple[int, int]:
    """A device's prompt and response positions, if a step's rows come in so many parts."""
    rollout, sizes = settings.rollout, job.mesh_sizes(settings)
    length, shards = rollout.max_new_tokens, job.devices // sizes["tensor"]
    tokens = settings.train.microbatch_tokens
    if settings.environment.name:
        rows = turns.capacity(settings) // parts
        rows = microbatches.rows_per_shard(rows, job.prompt_tokens + length, tokens, shards)
        return rows * job.prompt_tokens, rows * length
    rows = microbatches.rows_per_shard(rollout.rows // parts, length, tokens, shards)
    return _prompt_tokens(job, math.ceil(rollout.prompts / parts), sizes), rows * length


def _score(settings: schema.Settings, job: Job) -> dict[str, float]:
    model, sizes = job.teacher, job.mesh_sizes(settings)
    prompt_tokens, tokens = _tokens_at_once(settings, job, 1)
    tokens = max(tokens, prompt_tokens)
    return {
        "prompts": _cache_bytes(model, job, prompt_tokens, sizes["tensor"]),
        "activations": _layer_bytes(model, job, tokens, sizes["tensor"]),
        "head": job.compute_bytes * model.vocabulary * model.width / sizes["tensor"],
    }


def _update(settings: schema.Settings, job: Job) -> dict[str, float]:
    model, sizes, updates = (
        job.student,
        job.mesh_sizes(settings),
        settings.train.updates_per_rollout,
    )
    tensor, own_weights = sizes["tensor"], weights_per_device(job.student, sizes)
    prompt_tokens, tokens = _tokens_at_once(settings, job, updates)
    kept: float = model.width
    if not settings.train.remat:
        attention = 2 * (model.heads + model.kv_heads) * model.head_width
        kept += model.width + (2 * model.mlp_width + attention) / tensor
    head = model.vocabulary * model.width / tensor
    # Each shard of rows sums the head's gradient by itself, and then they add theirs up.
    head_gradient = 8 * head if job.devices > tensor else 0
    backward = 2.3 * _layer_bytes(model, job, max(tokens, prompt_tokens), tensor)
    gathered_layer = 2 * weights_per_device(model, sizes, resident=True) / model.layers
    return {
        "gradients": 4 * own_weights,
        "kept activations": job.compute_bytes * (tokens + prompt_tokens) * model.layers * kept,
        "one layer or the loss": max(backward, head_gradient),
        "cast weights": job.compute_bytes * (own_weights + gathered_layer + head),
        # In float32, with their gradients.
        "prompts": 8 / job.compute_bytes * _cache_bytes(model, job, prompt_tokens, tensor),
    }

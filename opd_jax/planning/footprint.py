"""What a step is likely to hold on a device, from its shapes alone.

Quick enough to try hundreds of layouts. It can be too high, so it chooses a layout and never
refuses a run: `memory.py` does that by a lower bound. `plan` has the compiler's own account.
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
from opd_jax.models import decoding, lora, weights
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import recipe
from opd_jax.sampling import rewrites, sampler
from opd_jax.step import microbatches, program, roles, writing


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
    # 0 is as many as the student's.
    teacher_prompt_tokens: int = 0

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


def trained_per_device(model: Architecture, sizes: Mapping[str, int], adapters: schema.Lora) -> int:
    return _weights_per_device(model, tuple(sizes.values()), False, adapters)


@functools.cache
def _weights_per_device(
    model: Architecture, sizes: tuple[int, ...], resident: bool, adapters: schema.Lora | None = None
) -> int:
    mesh = AbstractMesh(sizes, sharding.AXES)
    rules = sharding.RESIDENT if resident else sharding.TRAINING

    def shard_size(weight: Any, axes: sharding.Axes) -> int:
        place = jax.NamedSharding(mesh, sharding.partition(mesh, weight.shape, axes, rules))
        return math.prod(place.shard_shape(weight.shape))

    counted = lora.trainable(lora.attach(Decoder(model), adapters or schema.Lora()))
    return sum(jax.tree.leaves(weights.map_with_axes(shard_size, counted)))


def _cache_bytes(model: Architecture, job: Job, tokens: float, tensor: int) -> float:
    split = tensor if model.kv_heads % tensor == 0 else 1
    return job.compute_bytes * tokens * cache_width(model) / split


def teacher_prompt_tokens(settings: schema.Settings, job: Job) -> int:
    longest = job.teacher_prompt_tokens or job.prompt_tokens
    is_rewriting = "rewrite" in writing.writers(settings)
    return rewrites.prompt_cap(settings, longest) if is_rewriting else longest


def _prompts_per_device(job: Job, prompts: int, sizes: Mapping[str, int]) -> int:
    return math.ceil(prompts * sizes["tensor"] / job.devices)


def _layer_bytes(model: Architecture, job: Job, tokens: int, tensor: int) -> float:
    """The arrays of one layer's forward pass."""
    return job.compute_bytes * tokens * (3 * model.mlp_width / tensor + 4 * model.width)


def _teacher_bytes(
    settings: schema.Settings, model: Architecture, sizes: Mapping[str, int]
) -> float:
    exact = 2.0 * weights_per_device(model, sizes)
    if not settings.precision.int8_teacher:
        return exact
    tables = model.vocabulary * model.width * (1 if model.tied_head else 2)
    return exact * (1 + tables / weights_per_device(model, dict.fromkeys(sizes, 1))) / 2


def held_weights(
    settings: schema.Settings,
    student: Architecture,
    teacher: Architecture,
    sizes: Mapping[str, int],
) -> dict[str, float]:
    """Frozen weights count as stored in 16 bits."""
    frozen_student = 2.0 * weights_per_device(student, sizes)
    trained = 4.0 * trained_per_device(student, sizes, settings.lora)
    held = {
        "student": trained + frozen_student * bool(settings.lora.rank),
        "optimiser": 2 * trained,
        "teacher": _teacher_bytes(settings, teacher, sizes) * roles.holds_teacher(settings),
        "average": trained * (settings.teacher.weights == "ema"),
        "anchor": frozen_student * roles.holds_anchor(settings),
    }
    return {name: size for name, size in held.items() if size}


def estimate(settings: schema.Settings, job: Job) -> Footprint:
    sizes = job.mesh_sizes(settings)
    held = held_weights(settings, job.student, job.teacher, sizes)
    if job.idle_teachers:
        held["idle teachers"] = sum(_teacher_bytes(settings, t, sizes) for t in job.idle_teachers)
    phases, update = {}, _update(settings, job)
    if writing.student_samples(settings):
        phases["rollout"] = _rollout(
            settings, job, job.student, settings.rollout, job.prompt_tokens
        )
        if settings.precision.int8_cache:
            phases["rollout"]["cache"] /= job.compute_bytes
    if writing.teacher_samples(settings):
        sampling, prompt = writing.teacher_sampling(settings), teacher_prompt_tokens(settings, job)
        phases["teacher writes"] = _rollout(settings, job, job.teacher, sampling, prompt)
    if recipe.from_settings(settings.objective).needs_teacher:
        phases["score"] = _score(settings, job)
        if not program.scores_ahead(settings, job.platform):
            heads = 2 if settings.objective.anchor_share else 1
            inside = _score(settings, job, settings.train.updates_per_rollout)
            update["teacher's head"] = heads * inside["head"]
            update["teacher's prompts"] = inside["prompts"]
            # The teacher's layers finish before the student's start.
            students = update["kept activations"] + update["one layer or the loss"]
            update["teacher's larger layer"] = max(0, inside["activations"] - students)
    return Footprint(held, phases | {"update": update})


def _rollout(
    settings: schema.Settings, job: Job, model: Architecture, rollout: schema.Sampling, prompt: int
) -> dict[str, float]:
    training = job.mesh_sizes(settings)
    sizes = sharding.decoding_sizes(training, rollout.tensor)
    tensor, shards = sizes["tensor"], job.devices // sizes["tensor"]
    slots = sampler.slot_count(rollout, rollout.rows, shards) // shards
    length = prompt + rollout.max_new_tokens
    padding = 1.0
    if job.platform == "tpu" and job.compute_bytes == 2 and settings.mesh.attention != "plain":
        from opd_jax.ops import paged_cache  # Pallas takes a second to import.

        padding = math.prod(paged_cache.shape(1, 1, 1, length, model.head_width))
        padding /= length * model.head_width
    else:  # The earlier stages stay allocated.
        stages = decoding.cache_stages(prompt, rollout.max_new_tokens, job.platform)
        padding = sum(prompt + stage for stage in stages) / length
        is_one_cpu = job.platform == "cpu" and job.devices == 1
        padding *= 1 + decoding.tail_slots(rollout, slots, is_one_cpu) / slots
    prompts = rollout.rows if settings.environment.name else rollout.prompts
    prompt_tokens = prompt * _prompts_per_device(job, prompts, training)
    moving = model.vocabulary + model.layers * model.mlp_width / tensor if job.devices > 1 else 0
    return {
        "weights for decoding": job.compute_bytes * weights_per_device(model, sizes, resident=True),
        "cache": padding * _cache_bytes(model, job, slots * length, tensor),
        "prompts": _cache_bytes(model, job, 2 * prompt_tokens, training["tensor"]),
        "weights in transit": job.compute_bytes * moving * model.width,
    }


def _at_once(settings: schema.Settings, job: Job, parts: int) -> tuple[int, int]:
    """A device's prompts and response positions, if a step's rows come in so many parts."""
    rollout, sizes = settings.rollout, job.mesh_sizes(settings)
    length, shards = rollout.max_new_tokens, job.devices // sizes["tensor"]
    tokens = settings.train.microbatch_tokens
    if settings.has_prompt_per_row:
        rows = settings.most_rows // parts
        rows = microbatches.rows_per_shard(rows, job.prompt_tokens + length, tokens, shards)
        return rows, rows * length
    rows = microbatches.rows_per_shard(rollout.rows // parts, length, tokens, shards)
    return _prompts_per_device(job, math.ceil(rollout.prompts / parts), sizes), rows * length


def _score(settings: schema.Settings, job: Job, parts: int = 1) -> dict[str, float]:
    model, sizes = job.teacher, job.mesh_sizes(settings)
    prompts, tokens = _at_once(settings, job, parts)
    prompt_tokens = prompts * teacher_prompt_tokens(settings, job)
    tokens = max(tokens, prompt_tokens)
    return {
        "prompts": _cache_bytes(model, job, prompt_tokens, sizes["tensor"]),
        "activations": _layer_bytes(model, job, tokens, sizes["tensor"]),
        "head": job.compute_bytes * model.vocabulary * model.width / sizes["tensor"],
    }


def _update(settings: schema.Settings, job: Job) -> dict[str, float]:
    model, sizes = job.student, job.mesh_sizes(settings)
    tensor, own_weights = sizes["tensor"], weights_per_device(job.student, sizes)
    prompts, tokens = _at_once(settings, job, settings.train.updates_per_rollout)
    prompt_tokens, is_full = prompts * job.prompt_tokens, not settings.lora.rank
    kept: float = model.width
    if not settings.train.remat:
        attention = 2 * (model.heads + model.kv_heads) * model.head_width
        kept += model.width + (2 * model.mlp_width + attention) / tensor
    head = model.vocabulary * model.width / tensor
    # Each shard of rows sums the head's gradient by itself, and then they add theirs up.
    head_gradient = 8 * head if job.devices > tensor and is_full else 0
    backward = 2.3 * _layer_bytes(model, job, max(tokens, prompt_tokens), tensor)
    gathered_layer = 2 * weights_per_device(model, sizes, resident=True) / model.layers
    return {
        "gradients": 4 * trained_per_device(model, sizes, settings.lora),
        "kept activations": job.compute_bytes * (tokens + prompt_tokens) * model.layers * kept,
        "one layer or the loss": max(backward, head_gradient),
        "cast weights": job.compute_bytes * (own_weights * is_full + gathered_layer + head),
        # In float32, with their gradients.
        "prompts": 8 / job.compute_bytes * _cache_bytes(model, job, prompt_tokens, tensor),
    }

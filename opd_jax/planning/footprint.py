"""This estimates what a step is likely to hold on a device, from its shapes alone.

It is quick enough to try hundreds of layouts. It can be too high, so it chooses a layout and never
refuses a run: `memory.py` does that by a lower bound. `plan` has the compiler's own account.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import lora, weights
from opd_jax.models.architecture import Architecture, LayerKind
from opd_jax.models.decoder import Decoder
from opd_jax.models.mixer import Room
from opd_jax.ops.backends import Backend
from opd_jax.planning import counts, shapes
from opd_jax.sampling import pages, prefill
from opd_jax.sources import method as methods
from opd_jax.sources.base import Sampler
from opd_jax.sources.method import Method
from opd_jax.step import optimizer, spec

# By the model that samples.
SAMPLING_PHASES = {"student": "rollout", "teacher": "teacher writes"}


@dataclasses.dataclass(frozen=True)
class Job:
    """This is what a layout cannot change."""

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
    # Of responses that a user has seen, for `plan`'s estimate of the time.
    lengths: tuple[int, ...] = ()

    def mesh_sizes(self, settings: schema.Settings) -> dict[str, int]:
        return sharding.sizes_on_slices(settings.mesh, self.devices, self.slices)

    def method(self, settings: schema.Settings) -> Method:
        dtype = jnp.dtype(jnp.bfloat16 if self.compute_bytes == 2 else jnp.float32)
        backend = Backend(self.platform, dtype, settings.mesh.attention)
        widths = self.prompt_tokens, self.teacher_prompt_tokens or self.prompt_tokens
        return methods.of(settings, backend, widths)


class Footprint(NamedTuple):
    """These are bytes by part. The phases follow each other, and share their memory."""

    held: dict[str, float]
    phases: dict[str, dict[str, float]]

    @property
    def peak(self) -> float:
        return sum(self.held.values()) + max(sum(parts.values()) for parts in self.phases.values())


def weights_per_device(
    model: Architecture, sizes: Mapping[str, int], decoding_layout: bool = False
) -> int:
    return _weights_per_device(model, tuple(sizes.values()), decoding_layout)


def trained_per_device(model: Architecture, sizes: Mapping[str, int], adapters: schema.Lora) -> int:
    return _weights_per_device(model, tuple(sizes.values()), False, adapters)


@functools.cache
def _weights_per_device(
    model: Architecture,
    sizes: tuple[int, ...],
    decoding_layout: bool,
    adapters: schema.Lora | None = None,
) -> int:
    mesh = AbstractMesh(sizes, sharding.AXES)
    rules = sharding.DECODING if decoding_layout else sharding.TRAINING

    def shard_size(weight: Any, axes: sharding.Axes) -> int:
        place = jax.NamedSharding(mesh, sharding.partition(mesh, weight.shape, axes, rules))
        return math.prod(place.shard_shape(weight.shape))

    counted = lora.trainable(lora.attach(Decoder(model), adapters or schema.Lora()))
    return sum(jax.tree.leaves(weights.map_with_axes(shard_size, counted)))


def optimiser_bytes(
    settings: schema.Settings, model: Architecture, sizes: Mapping[str, int]
) -> int:
    """Counts a device's share of the optimiser's state, without its counters."""
    return _optimiser_bytes(settings.optimizer, settings.lora, model, tuple(sizes.values()))


@functools.lru_cache(maxsize=256)
def _optimiser_bytes(
    settings: schema.Optimizer, adapters: schema.Lora, model: Architecture, sizes: tuple[int, ...]
) -> int:
    mesh: Any = AbstractMesh(sizes, sharding.AXES)
    trained = weights.placed(lora.trainable(lora.attach(Decoder(model), adapters)), mesh)
    arrays = jax.tree.leaves(optimizer.state_shapes(settings, model, trained, mesh))
    return sum(
        x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in arrays if x.ndim
    )


def _prompts_per_device(job: Job, prompts: int, sizes: Mapping[str, int]) -> int:
    return math.ceil(prompts * sizes["tensor"] / job.devices)


def _layer_bytes(model: Architecture, job: Job, tokens: int, tensor: int) -> float:
    """Estimates the arrays of the hungriest layer's forward pass."""

    def of_layer(kind: LayerKind) -> float:
        width, gathered = 3 * model.active_mlp_width(kind) / tensor, 0.0
        if kind.has_experts and (own := model.experts):
            # Padded to tiles, of which each has a copy of its expert.
            width = 2 * (width + own.active * model.width)
            gathered = 5 * own.count * own.width * model.width / tensor
        if kind.mixer == "delta_net":
            # Much of it is in float32.
            width = max(width, 4 * counts.mixer_width(model, kind) / tensor)
        return tokens * (width + 4 * model.width) + gathered

    return job.compute_bytes * max(map(of_layer, model.kinds))


def _expert_copy(model: Architecture, job: Job) -> float:
    """The GPU compiler copies a device's share of all experts in float32 to change their layout."""
    return 4 * counts.expert_weights(model) / job.devices if job.devices > 1 else 0


def room(rollout: schema.Sampling, prompt: int, shards: int, platform: str) -> Room:
    return pages.room_for(rollout, rollout.rows, prompt, shards, platform)


def _teacher_bytes(
    settings: schema.Settings, model: Architecture, sizes: Mapping[str, int]
) -> float:
    exact = 2.0 * weights_per_device(model, sizes)
    if not settings.precision.int8_teacher:
        return exact
    tables = model.vocabulary * model.width * (1 if model.tied_head else 2)
    return exact * (1 + tables / weights_per_device(model, dict.fromkeys(sizes, 1))) / 2


def reference_shape(settings: schema.Settings, student: Architecture) -> Architecture:
    return shapes.of_model(name) if (name := settings.reference.model) else student


def held_weights(
    settings: schema.Settings,
    student: Architecture,
    teacher: Architecture,
    sizes: Mapping[str, int],
) -> dict[str, float]:
    """Frozen weights count as stored in 16 bits."""
    frozen_student = 2.0 * weights_per_device(student, sizes)
    trained = 4.0 * trained_per_device(student, sizes, settings.lora)
    places, reference = spec.places(settings), reference_shape(settings, student)
    role = "anchor" if settings.objective.anchor_share else "reference"
    held = {
        "student": trained + frozen_student * bool(settings.lora.rank),
        "optimiser": optimiser_bytes(settings, student, sizes),
        "teacher": _teacher_bytes(settings, teacher, sizes) * ("teacher" in places),
        "average": trained * ("average" in places),
        role: 2.0 * weights_per_device(reference, sizes) * ("reference" in places),
    }
    return {name: size for name, size in held.items() if size}


def estimate(settings: schema.Settings, job: Job) -> Footprint:
    sizes, method = job.mesh_sizes(settings), job.method(settings)
    held = held_weights(settings, job.student, job.teacher, sizes)
    if job.idle_teachers:
        held["idle teachers"] = sum(_teacher_bytes(settings, t, sizes) for t in job.idle_teachers)
    if settings.rollout.max_age:
        # An id, a log-probability, an entropy and an age at each position.
        held["carried"] = 16 * settings.rollout.rows * settings.rollout.max_new_tokens
    phases = {
        SAMPLING_PHASES[name]: sampling(settings, job, own) for name, own in method.samplers.items()
    }
    update, objective = _update(settings, job, method), method.spec.objective
    if objective.needs_teacher:
        model, tensor = job.teacher, sizes["tensor"]
        heads = 2 if objective.needs_reference else 1
        update["teacher's head"] = (
            heads * job.compute_bytes * model.vocabulary * model.width / tensor
        )
        # The teacher's layers finish before the student's start.
        students = update["kept activations"] + update["one layer or the loss"]
        update["teacher's larger layer"] = max(
            0, _layer_bytes(model, job, pack_lengths(settings, job, method)[1], tensor) - students
        )
    return Footprint(held, phases | {"update": update})


def sampling(settings: schema.Settings, job: Job, own: Sampler) -> dict[str, float]:
    (name, rollout, prompt), training = own, job.mesh_sizes(settings)
    model: Architecture = getattr(job, name)
    sizes = sharding.decoding_sizes(training, rollout.tensor)
    tensor, shards = sizes["tensor"], job.devices // sizes["tensor"]
    kept = functools.partial(counts.kept_bytes, model, itemsize=job.compute_bytes)
    padding = 1.0
    if job.platform == "tpu" and job.compute_bytes == 2 and settings.mesh.attention != "plain":
        padding += -model.head_width % 128 / model.head_width
    if name == "student" and settings.precision.int8_cache:
        padding /= job.compute_bytes
    prompts, again = rollout.prompts, {}
    if rollout.max_age:
        prompts, pack = 2 * prompts, pack_lengths(settings, job, job.method(settings))[0]
        packs, ends = job.devices // training["tensor"], prefill.RECURRENT_ROWS_A_PACK
        again["reading carried responses"] = (
            _layer_bytes(model, job, pack, training["tensor"])
            + kept(pack, ends, tensor=training["tensor"])
            + kept(packs * pack, packs * ends, tensor=tensor)
            + job.compute_bytes * weights_per_device(model, training)
        )
    # Every shard of rows may need any of them.
    prompts += _prompts_per_device(job, prompts, training)
    moving = (
        model.vocabulary + counts.over_layers(model, model.active_mlp_width) / tensor
        if job.devices > 1
        else 0
    )
    return {
        "weights for decoding": job.compute_bytes
        * weights_per_device(model, sizes, decoding_layout=True),
        "cache": counts.state_bytes(
            model, room(rollout, prompt, shards, job.platform), padding * job.compute_bytes, tensor
        ),
        "prompts": kept(prompt * prompts, prompts, tensor=tensor),
        "weights in transit": job.compute_bytes * moving * model.width
        + 2 * _expert_copy(model, job),
        **again,
    }


def pack_lengths(settings: schema.Settings, job: Job, method: Method) -> tuple[int, int]:
    """Returns the lengths of the largest pack, for the student and for the teacher."""
    shards, found = job.devices // job.mesh_sizes(settings)["tensor"], []
    for source in method.sources:
        prompts, group, widths = source.largest_shape()
        rows, cap = prompts * group // method.spec.updates, source.sampling.max_new_tokens
        size = method.spec.packing.sizes(rows, group, widths[0], cap, shards)[0]
        found.append((size.length(widths[0]), size.length(widths[1])))
    return max(found)


def _update(settings: schema.Settings, job: Job, method: Method) -> dict[str, float]:
    model, sizes = job.student, job.mesh_sizes(settings)
    tensor, own_weights = sizes["tensor"], weights_per_device(job.student, sizes)
    tokens, is_full = pack_lengths(settings, job, method)[0], not settings.lora.rank
    kept: float = model.layers * model.width
    if not settings.train.remat:
        products = counts.over_layers(
            model, lambda kind: 2 * model.active_mlp_width(kind) + counts.mixer_width(model, kind)
        )
        kept += model.layers * model.width + products / tensor
    head = model.vocabulary * model.width / tensor
    has_all_rows = method.spec.objective.needs_student_normaliser
    # Each shard of rows sums the head's gradient by itself, and then they add theirs up.
    head_gradient = 8 * head if job.devices > tensor and is_full and has_all_rows else 0
    backward = 2.3 * _layer_bytes(model, job, tokens, tensor)
    gathered_layer = 2 * weights_per_device(model, sizes, decoding_layout=True) / model.layers
    # Trained weights are float32, and computing in it makes no copy of them.
    is_cast = is_full and job.compute_bytes < 4
    return {
        "gradients": 4 * trained_per_device(model, sizes, settings.lora)
        + is_full * _expert_copy(model, job),
        "kept activations": job.compute_bytes * tokens * kept,
        "one layer or the loss": max(backward, head_gradient),
        "cast weights": job.compute_bytes * (own_weights * is_cast + gathered_layer + head),
    }

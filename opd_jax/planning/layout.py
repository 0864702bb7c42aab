"""Chooses the mesh, the slots, their cache and the micro-batch that a config leaves open."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import hosts, packing, sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.ops.backends import compute_dtype
from opd_jax.planning import chips, footprint, shapes
from opd_jax.planning.footprint import Job

# The share of a device's memory that an estimate may fill.
USABLE = 0.9
# Enough positions on an accelerator for their products to outweigh gathering the weights.
_MICROBATCH_TOKENS = 8192
# Below this many bytes of weights a chip, a further split costs more in exchanges than it saves.
_LEAST_DECODING_BYTES = 1e9
# Responses seldom all run to the cap. Those of `late` fill a seventh of a full cache at most.
_CACHE_SHARES = 0.0, 0.5, 0.25


class Layout(NamedTuple):
    mesh: schema.Mesh
    decoding_tensor: int
    slots: int
    cache_share: float
    microbatch_tokens: int

    def applied(self, settings: schema.Settings) -> schema.Settings:
        return dataclasses.replace(
            settings,
            mesh=self.mesh,
            rollout=dataclasses.replace(
                settings.rollout,
                tensor=self.decoding_tensor,
                slots=self.slots,
                cache_share=self.cache_share,
            ),
            train=dataclasses.replace(settings.train, microbatch_tokens=self.microbatch_tokens),
        )


def of(settings: schema.Settings) -> Layout:
    rollout = settings.rollout
    return Layout(
        settings.mesh,
        rollout.tensor,
        rollout.slots,
        rollout.cache_share,
        settings.train.microbatch_tokens,
    )


def job_on(
    devices: Sequence[jax.Device],
    settings: schema.Settings,
    prompt_tokens: int = 0,
    bytes_per_device: float | None = None,
) -> Job:
    """Returns the job of the models that `settings` name."""
    student = shapes.of_model(settings.student.model)
    teacher = shapes.of_model(settings.teacher.model or settings.student.model)
    return job_for((student, teacher), devices, settings, prompt_tokens, bytes_per_device)


def job_for(
    models: tuple[Architecture, Architecture],
    devices: Sequence[jax.Device],
    settings: schema.Settings,
    prompt_tokens: int,
    bytes_per_device: float | None = None,
) -> Job:
    """Every host calls it, and gets the same job, so that all choose the same layout."""
    return Job(
        *models,
        prompt_tokens=prompt_tokens,
        compute_bytes=compute_dtype(settings.precision, devices[0]).itemsize,
        platform=devices[0].platform,
        devices=len(devices),
        bytes_per_device=bytes_per_device or min(hosts.all_gather(chips.bytes_per_device(devices))),
        slices=sharding.slice_count(devices),
        most_tensor=min(Job.most_tensor, _closely_linked(devices)),
    )


def _closely_linked(devices: Sequence[jax.Device]) -> int:
    """Returns the size of a TPU slice or a GPU machine. A token cannot wait for a slower link."""
    return min(collections.Counter(getattr(d, "slice_index", 0) for d in devices).values())


def opened(settings: schema.Settings) -> schema.Settings:
    """Returns the settings with all of the layout left to `choose`."""
    mesh = dataclasses.replace(settings.mesh, data=1, fsdp=-1, tensor=1)
    return Layout(mesh, 0, 0, 0, 0).applied(settings)


def overrides(settings: schema.Settings, job: Job) -> dict[str, float | bool]:
    """Returns the layout as config keys."""
    return {
        **{f"mesh.{axis}": size for axis, size in job.mesh_sizes(settings).items()},
        "rollout.tensor": settings.rollout.tensor or job.mesh_sizes(settings)["tensor"],
        "rollout.slots": settings.rollout.slots or settings.rollout.rows,
        "rollout.cache_share": settings.rollout.cache_share or 1.0,
        "train.microbatch_tokens": settings.train.microbatch_tokens,
        "train.remat": settings.train.remat,
    }


def is_likely_to_fit(settings: schema.Settings, job: Job) -> bool:
    return footprint.estimate(settings, job).peak <= USABLE * job.bytes_per_device


def choose(settings: schema.Settings, job: Job) -> schema.Settings:
    """Returns the first of the candidates that is estimated to fit, or else the smallest."""
    candidates = list(_candidates(settings, job))
    for candidate in candidates:
        if is_likely_to_fit(candidate, job):
            return candidate
    peaks = [footprint.estimate(candidate, job).peak for candidate in candidates]
    # Among those that are about as small, the earliest is the fastest.
    return next(c for c, peak in zip(candidates, peaks, strict=True) if peak <= 1.02 * min(peaks))


def choose_together(
    tasks: Mapping[str, schema.Settings], jobs: Mapping[str, Job]
) -> dict[str, schema.Settings]:
    """Tasks share the student, and so the mesh: the one with the most tensor parallelism."""
    alone = {name: choose(settings, jobs[name]) for name, settings in tasks.items()}
    if len({settings.mesh for settings in alone.values()}) == 1:
        return alone
    mesh = max((settings.mesh for settings in alone.values()), key=lambda mesh: mesh.tensor)
    return {
        name: choose(dataclasses.replace(settings, mesh=mesh), jobs[name])
        for name, settings in tasks.items()
    }


def with_idle_teachers(jobs: Mapping[str, Job], teachers: Mapping[str, str]) -> dict[str, Job]:
    """`teachers` has the same value for the tasks that share one. Some may hold none."""
    distinct = {teachers[name]: job.teacher for name, job in jobs.items() if name in teachers}
    return {
        name: dataclasses.replace(
            job, idle_teachers=tuple(t for key, t in distinct.items() if key != teachers.get(name))
        )
        for name, job in jobs.items()
    }


def decoding_tensor(model: Architecture, mesh: Mesh, dtype: jnp.dtype) -> int:
    """Chooses decoding's tensor degree for one model, where nothing is trained."""
    devices = list(mesh.devices.flat)
    most = min(Job.most_tensor, _closely_linked(devices))
    job = Job(model, model, 0, dtype.itemsize, devices[0].platform, mesh.size, 0, most_tensor=most)
    return _decoding_tensors(job, mesh.shape, [model])[0]


def _candidates(settings: schema.Settings, job: Job) -> Iterator[schema.Settings]:
    """Yields the fastest first. Fewer slots come last, since decoding is most of a step."""
    asked, samplers = settings.rollout.tensor, [job.student]
    if schema.WRITERS[settings.responses.writers[0]].teacher:
        samplers.append(job.teacher)
    for slots, share in _pools(settings.rollout):
        for mesh in _meshes(settings, job):
            sizes = sharding.sizes_on_slices(mesh, job.devices, job.slices)
            for tensor in [asked] if asked else _decoding_tensors(job, sizes, samplers):
                for tokens in _microbatches(settings, job):
                    yield Layout(mesh, tensor, slots, share, tokens).applied(settings)


def _halvings(start: int, least: int) -> Iterator[int]:
    yield start
    while start > least:
        start = max(-(-start // 2), least)
        yield start


def _pools(rollout: schema.Sampling) -> list[tuple[int, float]]:
    """Returns slots with their `cache_share`. The cache shrinks before the slots do."""
    # 0 is all, also for an evaluation with more rows than a step.
    slots = [rollout.slots] if rollout.slots else [0, *list(_halvings(rollout.rows, 1))[1:]]
    shares = [rollout.cache_share] if rollout.cache_share or rollout.ignore_stop else _CACHE_SHARES
    return [(slots[0], share) for share in shares] + [(fewer, shares[-1]) for fewer in slots[1:]]


def _microbatches(settings: schema.Settings, job: Job) -> list[int]:
    if settings.train.microbatch_tokens:
        return [settings.train.microbatch_tokens]
    rollout = settings.rollout
    usual = _MICROBATCH_TOKENS
    if job.platform == "cpu":
        # A micro-batch reads all experts, and each token uses only a few.
        experts = [own for model in (job.student, job.teacher) if (own := model.experts)]
        sparsity = max((own.count // own.active for own in experts if own.count), default=1)
        usual = min(packing.DEFAULT_TOKENS * sparsity, usual)
    # A pack computes its prompt, so a long one is worth a pack that holds its whole group.
    of_group = min(rollout.group_size * rollout.max_new_tokens, 2 * job.prompt_tokens)
    return list(_halvings(max(usual, of_group), rollout.max_new_tokens))


def _degrees(job: Job, devices: int, *heads: int) -> list[int]:
    """Returns the tensor degrees that leave whole key-value heads on each device."""
    counts = (devices, *heads)
    return [n for n in range(1, job.most_tensor + 1) if all(count % n == 0 for count in counts)]


def _starting_at(first: int, degrees: list[int]) -> list[int]:
    return [degree for degree in degrees if degree >= min(first, degrees[-1])]


def _meshes(settings: schema.Settings, job: Job) -> list[schema.Mesh]:
    """Offers no more tensor parallelism than it takes to give every device a row of an update."""
    if settings.mesh != opened(settings).mesh:
        return [settings.mesh]
    within_slice = job.devices // job.slices
    rows = settings.most_rows // settings.train.updates_per_rollout
    degrees = _degrees(job, within_slice, job.student.kv_heads, job.teacher.kv_heads)
    return [
        dataclasses.replace(settings.mesh, tensor=tensor)
        for tensor in _starting_at(1 if job.platform == "cpu" else -(-job.devices // rows), degrees)
    ]


def _decoding_tensors(
    job: Job, sizes: Mapping[str, int], samplers: Sequence[Architecture]
) -> list[int]:
    """Every token reads a chip's share of the weights, so a large model is split widely."""
    degrees = _degrees(
        job, sizes["fsdp"] * sizes["tensor"], *(model.kv_heads for model in samplers)
    )
    whole = footprint.weights_per_device(job.student, dict.fromkeys(sharding.AXES, 1))
    worthwhile = [n for n in degrees if job.compute_bytes * whole / n >= _LEAST_DECODING_BYTES]
    as_in_training = [n for n in degrees if n <= sizes["tensor"]]
    first = max(as_in_training + ([] if job.platform == "cpu" else worthwhile))
    # Last, a mesh's own degree that is wider than all of those: it splits the weights further.
    return _starting_at(first, degrees) + [sizes["tensor"]] * (sizes["tensor"] > degrees[-1])

"""The arithmetic and the memory traffic of a step follow from its shapes alone."""

import heapq
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.objectives import recipe
from opd_jax.planning.chips import Chip
from opd_jax.planning.footprint import Job, cache_width, trained_per_device
from opd_jax.sampling.pages import PoolShape


class Work(NamedTuple):
    """This is one device's. Padding and rematerialisation do not count."""

    flops: float
    bytes: float

    def seconds(self, chip: Chip) -> float:
        return max(self.flops / chip.flops, self.bytes / chip.memory_bytes_per_second)


def _layer_weights(model: Architecture) -> int:
    attention = 2 * (model.heads + model.kv_heads) * model.head_width
    return model.layers * model.width * (attention + 3 * model.mlp_width)


def _head_weights(model: Architecture) -> int:
    return model.vocabulary * model.width


def all_weights(model: Architecture) -> int:
    return _layer_weights(model) + _head_weights(model)


def decoding_steps(lengths: Iterable[int], slots: int) -> int:
    """Each row takes the first slot that comes free, as in the sampler."""
    ends = [0] * slots
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + int(length))
    return max(ends)


def slots(settings: schema.Settings, job: Job, rows: int) -> int:
    sizes = sharding.decoding_sizes(job.mesh_sizes(settings), settings.rollout.tensor)
    shards = job.devices // sizes["tensor"]
    return shards * PoolShape.of(settings.rollout, rows, 0, shards, "cpu").slots


def of_step(
    settings: schema.Settings,
    job: Job,
    samplers: Collection[str],
    prompts_P: np.ndarray,
    prompt_R: np.ndarray,
    responses_R: np.ndarray,
    *,
    passes: float | None = None,
) -> dict[str, Work]:
    """Returns the work by phase, for prompts and responses of these lengths.

    `samplers` names the models that sample, and `prompt_R` the prompt of each response. Without
    `passes`, the slots write one token a pass and wait for every response.
    """
    prompts_P, responses_R = prompts_P.astype(float), responses_R.astype(float)
    tokens = responses_R.sum()
    # Pairs of a query and a key that it sees.
    response_pairs = (responses_R * (prompts_P[prompt_R] + responses_R / 2)).sum()
    pairs = response_pairs + (prompts_P**2 / 2).sum()

    def forward(model: Architecture, head: bool = True) -> float:
        products = _layer_weights(model) * (prompts_P.sum() + tokens)
        attention = 2 * model.layers * model.heads * model.head_width * pairs
        return 2 * (products + attention + head * _head_weights(model) * tokens) / job.devices

    student, teacher = job.student, job.teacher
    sizes = sharding.decoding_sizes(job.mesh_sizes(settings), settings.rollout.tensor)
    steps = (
        decoding_steps(responses_R, slots(settings, job, len(responses_R)))
        if passes is None
        else passes / max(len(samplers), 1)
    )

    def writing_by(model: Architecture, int8_cache: bool = False) -> Work:
        weights_read = steps * all_weights(model) / sizes["tensor"]
        cache_read = response_pairs * cache_width(model) / job.devices
        cache_read *= 1 if int8_cache else job.compute_bytes
        return Work(forward(model), job.compute_bytes * weights_read + cache_read)

    work, objective = {}, recipe.from_settings(settings.objective)
    if "student" in samplers:
        work["rollout"] = writing_by(student, settings.precision.int8_cache)
    if "teacher" in samplers:
        work["teacher writes"] = writing_by(teacher)
    if objective.needs_teacher:
        scorers = [teacher, student] if objective.with_reference else [teacher]
        read = (
            job.compute_bytes * sum(map(all_weights, scorers)) / job.mesh_sizes(settings)["tensor"]
        )
        work["score"] = Work(sum(map(forward, scorers)), read)
    # Frozen weights need no gradient, which saves one of the three passes.
    passes, trained = 3, all_weights(student)
    if settings.lora.rank:
        alone = dict.fromkeys(sharding.AXES, 1)
        passes, trained = 2, trained_per_device(student, alone, settings.lora)
    # Adam reads the weights, their gradients and two moments, and writes three of the four.
    optimiser = settings.train.updates_per_rollout * 7 * 4 * trained / job.devices
    flops = passes * forward(student, objective.needs_student_normaliser)
    return work | {"update": Work(flops, optimiser)}


def utilisation(work: dict[str, Work], chip: Chip, seconds: float) -> dict[str, float]:
    """Measures over a whole step, since one program has no clock for its phases."""
    decoded = sum(work[phase].bytes for phase in ("rollout", "teacher writes") if phase in work)
    return {
        "perf/mfu": sum(phase.flops for phase in work.values()) / chip.flops / seconds,
        "perf/decode_bandwidth": decoded / chip.memory_bytes_per_second / seconds,
    }

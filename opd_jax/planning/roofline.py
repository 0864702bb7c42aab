"""The arithmetic and the memory traffic of a step follow from its shapes alone."""

import heapq
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.objectives import recipe
from opd_jax.planning import counts
from opd_jax.planning.chips import Chip
from opd_jax.planning.footprint import (
    SAMPLING_PHASES,
    Job,
    optimiser_bytes,
    reference_shape,
    trained_per_device,
)
from opd_jax.sampling import pages


class Work(NamedTuple):
    """This is one device's. Padding and rematerialisation do not count."""

    flops: float
    bytes: float

    def seconds(self, chip: Chip) -> float:
        return max(self.flops / chip.flops, self.bytes / chip.memory_bytes_per_second)


def finishing_passes(lengths: Iterable[int], slots: int) -> np.ndarray:
    """Each row takes the first slot that comes free, as in the sampler."""
    ends, found = [0] * slots, []
    for length in lengths:
        found.append(ends[0] + int(length))
        heapq.heapreplace(ends, found[-1])
    return np.array(found)


class CarriedStep(NamedTuple):
    trained_R: np.ndarray
    passes: int
    # What the unfinished responses had written before the step.
    read_again_R: np.ndarray


def carried_steps(lengths_SR: np.ndarray, slots: int, max_age: int) -> Iterator[CarriedStep]:
    """Plays `rollout.max_age` through, for responses of these lengths and a token a pass."""
    count = lengths_SR.shape[1]
    lengths_R, (written_R, age_R) = lengths_SR[0], np.zeros((2, count), int)
    for new_R in lengths_SR[1:]:
        lengths_R = np.append(lengths_R, new_R)
        written_R, age_R = np.pad([written_R, age_R], [(0, 0), (0, count)])
        left_R, end_R = lengths_R - written_R, np.zeros_like(lengths_R)
        end_R[left_R > 0] = finishing_passes(left_R[left_R > 0], slots)
        passes = end_R[age_R >= max_age].max(initial=np.sort(end_R)[count - 1])
        trained, kept = np.split(np.argsort(end_R > passes, kind="stable"), 2)
        yield CarriedStep(
            lengths_R[trained], int(passes), written_R[(left_R > 0) & (written_R > 0)]
        )
        written_R, kept = written_R + (passes - end_R + left_R).clip(0, left_R), np.sort(kept)
        age_R = (age_R + (written_R > 0))[kept]
        lengths_R, written_R = lengths_R[kept], written_R[kept]


def slots(settings: schema.Settings, job: Job, rows: int) -> int:
    sizes = sharding.decoding_sizes(job.mesh_sizes(settings), settings.rollout.tensor)
    shards = job.devices // sizes["tensor"]
    return shards * pages.room_for(settings.rollout, rows, 0, shards, "cpu").slots


def layer_flops(
    model: Architecture, prompts_P: np.ndarray, prompt_R: np.ndarray, responses_R: np.ndarray
) -> float:
    """Counts one forward pass without the head, on all devices together."""
    start_R, tokens = prompts_P[prompt_R], float(prompts_P.sum() + responses_R.sum())
    pairs = counts.pairs(model, start_R, start_R + responses_R)
    pairs += counts.pairs(model, 0 * prompts_P, prompts_P)
    # The delta rule reads its matrix twice, and adds to it.
    products = (counts.layer_weights(model) + 3 * counts.recurrent_size(model)) * tokens
    return 2 * (products + 2 * model.heads * model.head_width * pairs)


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
    lengths, tokens = (prompts_P, prompt_R, responses_R), float(responses_R.sum())

    def forward(model: Architecture, head: bool = True) -> float:
        return (
            layer_flops(model, *lengths) + 2 * head * counts.head_weights(model) * tokens
        ) / job.devices

    student, teacher = job.student, job.teacher
    sizes = sharding.decoding_sizes(job.mesh_sizes(settings), settings.rollout.tensor)
    steps = (
        finishing_passes(responses_R, slots(settings, job, len(responses_R))).max(initial=0)
        if passes is None
        else passes / max(len(samplers), 1)
    )

    def writing_by(model: Architecture, int8_cache: bool = False) -> Work:
        # Each shard of rows reads the experts that its own tokens choose.
        at_once = max(tokens / max(steps, 1) * sizes["tensor"] / job.devices, 1)
        weights_read = steps * counts.used_weights(model, at_once) / sizes["tensor"]
        start_R = prompts_P[prompt_R]
        cache_read = counts.pairs(model, start_R, start_R + responses_R) * counts.key_value_size(
            model
        )
        cache_read *= 1 if int8_cache else job.compute_bytes
        # A recurrent state is read and written in float32.
        cache_read = (cache_read + 8 * tokens * counts.recurrent_size(model)) / job.devices
        return Work(forward(model), job.compute_bytes * weights_read + cache_read)

    work, objective = {}, recipe.from_settings(settings.objective)
    if "student" in samplers:
        work[SAMPLING_PHASES["student"]] = writing_by(student, settings.precision.int8_cache)
    if "teacher" in samplers:
        work[SAMPLING_PHASES["teacher"]] = writing_by(teacher)
    if objective.needs_teacher:
        scorers = [teacher, *[reference_shape(settings, student)] * objective.needs_reference]
        read = (
            job.compute_bytes
            * sum(counts.used_weights(model, np.inf) for model in scorers)
            / job.mesh_sizes(settings)["tensor"]
        )
        work["score"] = Work(sum(map(forward, scorers)), read)
    # An update costs three forward passes, or two where frozen weights need no gradient.
    forwards, trained = 3, counts.used_weights(student, np.inf)
    alone = dict.fromkeys(sharding.AXES, 1)
    all_trained = trained_per_device(student, alone, settings.lora)
    if settings.lora.rank:
        forwards, trained = 2, all_trained
    # An update reads the gradients, and both reads and writes the weights and their state.
    state = optimiser_bytes(settings, student, alone) / (4 * all_trained)
    optimiser = settings.train.updates_per_rollout * (3 + 2 * state) * 4 * trained / job.devices
    flops = forwards * forward(student, objective.needs_student_normaliser)
    return work | {"update": Work(flops, optimiser)}


def utilisation(work: dict[str, Work], chip: Chip, seconds: float) -> dict[str, float]:
    """Measures over a whole step, since one program has no clock for its phases."""
    decoded = sum(work[phase].bytes for phase in SAMPLING_PHASES.values() if phase in work)
    return {
        "perf/mfu": sum(phase.flops for phase in work.values()) / chip.flops / seconds,
        "perf/decode_bandwidth": decoded / chip.memory_bytes_per_second / seconds,
    }

"""Whether a config fits a TPU slice, by the compiler's account, and what would if it does not."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from opd_jax.config import schema
from opd_jax.planning import chips, footprint, layout, roofline, slices, tpu_step
from opd_jax.planning.footprint import Job

_log = logging.getLogger(__name__)

# A proposal is compiled before it is made, and each compilation can take minutes.
_MOST_ATTEMPTS = 3


def make(settings: schema.Settings, target: slices.Slice) -> dict[str, Any]:
    """The content of plan.json."""
    devices = slices.devices(target)
    limit = devices[0].device_memory_bytes_limit
    job = layout.job_on(devices, settings, settings.data.max_prompt_tokens, limit)
    chosen = layout.choose(settings, job)
    plan = _assess(chosen, job, target, devices)
    plan["proposal"] = None if plan["fits"] else _proposal(settings, chosen, job, target)
    return plan


def _assess(
    settings: schema.Settings, job: Job, target: slices.Slice, devices: Sequence[jax.Device]
) -> dict[str, Any]:
    estimate = footprint.estimate(settings, job)
    account = tpu_step.Account(None)
    if sum(estimate.held.values()) <= job.bytes_per_device:
        _log.info("Compiling the step for %s. A large model takes minutes.", target)
        account = tpu_step.account(tpu_step.lower(settings, job, devices))
    needed = account.bytes_per_chip or round(estimate.peak)
    collectives = account.program and account.program.decoding_collectives(job.student.layers)
    return {
        "topology": str(target),
        "chips": job.devices,
        "fits": account.program is not None and needed <= job.bytes_per_device,
        "bytes_per_chip": needed,
        "hbm_bytes_per_chip": int(job.bytes_per_device),
        "bytes_per_chip_source": "compiler" if account.bytes_per_chip else "estimate",
        "layout": layout.overrides(settings, job),
        "bytes_by_part": _whole(estimate.held | {"scratch": needed - sum(estimate.held.values())}),
        "estimated_scratch_bytes": {name: _whole(parts) for name, parts in estimate.phases.items()},
        "largest_array": account.program and str(account.program.largest_array()),
        "decoding_collectives": collectives
        and [
            {
                "operation": collective.operation,
                "arrays": [str(array) for array in collective.results],
                "bytes": sum(array.bytes for array in collective.results),
                "count": collective.count,
            }
            for collective in collectives
        ],
        "roofline_estimate": _roofline(settings, job, chips.KNOWN[devices[0].device_kind]),
    }


def _whole(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items()}


def _roofline(settings: schema.Settings, job: Job, chip: chips.Chip) -> dict[str, Any]:
    rollout = settings.rollout
    prompts_P = np.full(rollout.prompts, job.prompt_tokens)
    responses_PG = np.full((rollout.prompts, rollout.group_size), rollout.max_new_tokens)
    return {
        phase: {
            "seconds": work.seconds(chip),
            "bound_by": "arithmetic" if work.seconds(chip) == work.flops / chip.flops else "memory",
            "flops_per_chip": work.flops,
            "bytes_per_chip": work.bytes,
        }
        for phase, work in roofline.of_step(settings, job, prompts_P, responses_PG).items()
    }


def _proposal(
    asked: schema.Settings, failed: schema.Settings, job: Job, target: slices.Slice
) -> dict[str, Any] | None:
    attempts = 0
    for place, settings, resized in _alternatives(asked, job, target):
        if place == target and layout.overrides(settings, job) == layout.overrides(failed, job):
            continue
        plan = _assess(settings, resized, place, slices.devices(place))
        if plan["fits"]:
            return {key: plan[key] for key in ("topology", "layout", "bytes_per_chip")}
        if (attempts := attempts + 1) == _MOST_ATTEMPTS:
            break
    return None


def _alternatives(
    asked: schema.Settings, job: Job, target: slices.Slice
) -> Iterator[tuple[slices.Slice, schema.Settings, Job]]:
    """Layouts that are estimated to fit: on this slice, and then on ever larger ones."""
    free = layout.opened(asked)
    rematerialised = dataclasses.replace(free, train=dataclasses.replace(free.train, remat=True))
    for place in (target, *target.larger()):
        resized = dataclasses.replace(job, devices=place.chips)
        for settings in (free, rematerialised):
            settings = layout.choose(settings, resized)
            if footprint.estimate(settings, resized).peak <= layout.USABLE * job.bytes_per_device:
                yield place, settings, resized
                break

"""Whether a config fits its devices, by the compiler's account, and what would if it does not."""

import dataclasses
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from opd_jax.config import schema, validation
from opd_jax.planning import chips, footprint, layout, lowering, roofline, slices, token_loops
from opd_jax.planning.footprint import Job
from opd_jax.step import roles, writing

_log = logging.getLogger(__name__)

# A proposal is compiled before it is made, and each compilation can take minutes.
_MOST_ATTEMPTS = 3
# After the compiler has refused a layout, the next must be estimated at this share of it or less.
_SHRINK = 0.8

Tasks = Mapping[str, schema.Settings]


def make(settings: schema.Settings, target: slices.Slice) -> dict[str, Any]:
    """The content of plan.json. With several tasks it is the worst one's, and `tasks` has all."""
    devices, tasks = slices.devices(target), validation.by_task(settings)
    limit = slices.usable_bytes(target)
    jobs = {
        name: layout.job_on(devices, task, task.data.max_prompt_tokens, limit)
        for name, task in tasks.items()
    }
    if not settings.mesh.offload_teachers:
        held = {name: t.teacher.model for name, t in tasks.items() if roles.holds_teacher(t)}
        jobs = layout.with_idle_teachers(jobs, held)
    chosen = layout.choose_together(tasks, jobs)
    plan = _assess_all(chosen, jobs, target)
    plan["proposal"] = None if plan["fits"] else _proposal(tasks, chosen, jobs, target)
    return plan


def _assess_all(tasks: Tasks, jobs: Mapping[str, Job], target: slices.Slice) -> dict[str, Any]:
    plans = {name: _assess(task, jobs[name], target) for name, task in tasks.items()}
    worst = max(plans, key=lambda name: (not plans[name]["fits"], plans[name]["bytes_per_chip"]))
    named = {"task": worst, "tasks": plans} if worst else {}
    return plans[worst] | named | {"layout": _overrides(tasks, jobs)}


def _overrides(tasks: Tasks, jobs: Mapping[str, Job]) -> dict[str, Any]:
    return {
        f"tasks.{name}.{key}" if name and not key.startswith("mesh.") else key: value
        for name, task in tasks.items()
        for key, value in layout.overrides(task, jobs[name]).items()
    }


def _compiled(
    settings: schema.Settings, job: Job, target: slices.Slice, held: Mapping[str, float]
) -> lowering.Account:
    if sum(held.values()) > job.bytes_per_device:
        return lowering.Account(None)
    _log.info("Compiling the step for %s. A large model takes minutes.", target)
    with slices.tracing_for(target):
        programs = lowering.programs(settings, job, slices.devices(target))
    accounts = [lowering.account(program.lowered) for program in programs]
    if not all(account.bytes_per_chip for account in accounts):
        return lowering.Account(None)
    # A program's account leaves out the weights that it does not read.
    needed = max(
        (account.bytes_per_chip or 0) + sum(held[part] for part in held.keys() - program.reads)
        for account, program in zip(accounts, programs, strict=True)
    )
    fits = all(account.program for account in accounts)
    kernels = tuple(sorted({kernel for account in accounts for kernel in account.kernels}))
    return lowering.Account(round(needed), accounts[0].program if fits else None, kernels)


def _assess(settings: schema.Settings, job: Job, target: slices.Slice) -> dict[str, Any]:
    estimate = footprint.estimate(settings, job)
    started = time.perf_counter()
    account = _compiled(settings, job, target, estimate.held)
    compile_seconds = time.perf_counter() - started
    needed = account.bytes_per_chip or round(estimate.peak)
    loops = []
    if account.program and (writing.student_samples(settings) or writing.teacher_samples(settings)):
        writer = job.student if writing.student_samples(settings) else job.teacher
        loops = [*map(_loop, token_loops.find(account.program, writer.layers))]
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
        "compile_seconds": round(compile_seconds, 1),
        "attention_kernels": account.program and list(account.kernels),
        "token_loops": loops,
        "decoding_collectives": loops[-1]["collectives"] if loops else None,
        "roofline_estimate": _roofline(settings, job, chips.KNOWN[slices.kind(target)]),
    }


def _loop(loop: token_loops.TokenLoop) -> dict[str, Any]:
    collectives = [
        {
            "operation": collective.operation,
            "arrays": [str(array) for array in collective.results],
            "bytes": sum(array.bytes for array in collective.results),
            "count": collective.times,
        }
        for collective in loop.collectives
    ]
    return loop._asdict() | {"cache": str(loop.cache), "collectives": collectives}


def _whole(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items()}


def _roofline(settings: schema.Settings, job: Job, chip: chips.Chip) -> dict[str, Any]:
    rollout = settings.rollout
    shape = rollout.prompts, rollout.group_size
    if settings.environment.name:
        shape = settings.most_rows, 1
    prompts_P = np.full(shape[0], job.prompt_tokens)
    responses_PG = np.full(shape, rollout.max_new_tokens)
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
    asked: Tasks, refused: Tasks, jobs: Mapping[str, Job], target: slices.Slice
) -> dict[str, Any] | None:
    budget, place = math.inf, target
    for _ in range(_MOST_ATTEMPTS):
        estimate = max(footprint.estimate(task, jobs[name]).peak for name, task in refused.items())
        if all(layout.is_likely_to_fit(task, jobs[name]) for name, task in refused.items()):
            budget = _SHRINK * estimate / layout.USABLE
        if not (alternative := _alternative(asked, jobs, place, budget)):
            break
        refused, jobs, place = alternative
        if (plan := _assess_all(*alternative))["fits"]:
            return {key: plan[key] for key in ("topology", "layout", "bytes_per_chip")}
    return None


def _alternative(
    asked: Tasks, jobs: Mapping[str, Job], target: slices.Slice, budget: float = math.inf
) -> tuple[Tasks, dict[str, Job], slices.Slice] | None:
    """A layout that is estimated to fit `budget`: on this slice, or else on the smallest larger."""
    free = {name: layout.opened(task) for name, task in asked.items()}
    rematerialised = {
        name: dataclasses.replace(task, train=dataclasses.replace(task.train, remat=True))
        for name, task in free.items()
    }
    for place in (target, *target.larger()):
        resized = {
            name: dataclasses.replace(job, devices=place.chips, most_tensor=Job.most_tensor)
            for name, job in jobs.items()
        }
        limited = {
            name: dataclasses.replace(job, bytes_per_device=min(budget, job.bytes_per_device))
            for name, job in resized.items()
        }
        for tasks in (free, rematerialised):
            tasks = layout.choose_together(tasks, limited)
            if all(layout.is_likely_to_fit(task, limited[name]) for name, task in tasks.items()):
                return tasks, resized, place
    return None

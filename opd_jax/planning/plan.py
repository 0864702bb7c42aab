"""The compiler's account says whether a config fits its devices, and what would if it does not."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opd_jax.config import schema, validation
from opd_jax.config import stages as staging
from opd_jax.config.stages import Stage, Stages
from opd_jax.models import source
from opd_jax.planning import (
    chips,
    compiled_text,
    footprint,
    layout,
    lengths,
    lowering,
    roofline,
    slices,
)
from opd_jax.planning.footprint import Job
from opd_jax.step import spec

_log = logging.getLogger(__name__)

# A proposal is compiled before it is made, and each compilation can take minutes.
_MOST_ATTEMPTS = 3
# After the compiler has refused a layout, the next must be estimated at this share of it or less.
_SHRINK = 0.8
_STEPS_DRAWN = 32
_WRITING = "It is not compiled. It needs no more memory than training on its teacher's responses."

Tasks = Mapping[str, schema.Settings]


def _of_run(
    settings: schema.Settings, target: slices.Slice, given: Sequence[int]
) -> dict[str, Any]:
    """Of several tasks it returns the worst one's plan, in which `tasks` has all."""
    devices, tasks = slices.devices(target), validation.by_task(settings)
    limit = slices.usable_bytes(target)
    jobs = {
        name: dataclasses.replace(
            layout.job_on(devices, task, task.data.max_prompt_tokens, limit), lengths=tuple(given)
        )
        for name, task in tasks.items()
    }
    if not settings.mesh.offload_teachers:
        held = {name: t.teacher.model for name, t in tasks.items() if "teacher" in spec.places(t)}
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
    needed = max(
        (account.bytes_per_chip or 0) + program.bytes_beside
        for account, program in zip(accounts, programs, strict=True)
    )
    texts = [account.program for account in accounts if account.program]
    if len(texts) < len(accounts):
        return lowering.Account(round(needed))
    # The first program need not sample: the data may write some steps, and the student the rest.
    shown = next((text for text in texts if text.loops_over_tokens()), texts[0])
    kernels = {kernel for text in texts for kernel in text.attention_kernels()}
    return lowering.Account(round(needed), shown, tuple(sorted(kernels)))


def _assess(settings: schema.Settings, job: Job, target: slices.Slice) -> dict[str, Any]:
    estimate = footprint.estimate(settings, job)
    started = time.perf_counter()
    account = _compiled(settings, job, target, estimate.held)
    compile_seconds = time.perf_counter() - started
    needed, chip = account.bytes_per_chip or round(estimate.peak), chips.KNOWN[slices.kind(target)]
    loops = []
    if account.program and job.method(settings).samplers:
        loops = [*map(_loop, compiled_text.token_loops(account.program))]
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
        "roofline_estimate": _roofline(settings, job, chip),
        "estimated_step_seconds": _step_seconds(settings, job, chip),
    }


def _loop(loop: compiled_text.TokenLoop) -> dict[str, Any]:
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


def _step_seconds(
    settings: schema.Settings, job: Job, chip: chips.Chip
) -> dict[str, dict[str, float]]:
    """Estimates each phase's seconds for each distribution of lengths, as a mean over steps."""
    # The first steps of a run that carries responses over have only the short ones.
    first = min(settings.rollout.max_age, _STEPS_DRAWN)
    cap, shape = settings.rollout.max_new_tokens, (first + _STEPS_DRAWN, settings.most_rows)
    drawn = {name: lengths.draw(name, cap, shape) for name in lengths.WORKLOADS}
    if job.lengths:
        drawn["given"] = np.random.default_rng(0).choice(job.lengths, shape).clip(1, cap)
    steps = {name: [*_steps(settings, job, own)][first:] for name, own in drawn.items()}
    return {
        name: {
            phase: float(np.mean([work[phase].seconds(chip) for work in own])) for phase in own[0]
        }
        for name, own in steps.items()
    }


def _steps(
    settings: schema.Settings, job: Job, lengths_SR: np.ndarray
) -> Iterator[dict[str, roofline.Work]]:
    if not (max_age := settings.rollout.max_age):
        yield from (_work(settings, job, lengths_R) for lengths_R in lengths_SR)
        return
    slots = roofline.slots(settings, job, settings.rollout.rows)
    for trained_R, passes, again_R in roofline.carried_steps(lengths_SR, slots, max_age):
        prompts_P = np.full(len(again_R), job.prompt_tokens)
        flops = roofline.layer_flops(job.student, prompts_P, np.arange(len(again_R)), again_R)
        yield {"prefill": roofline.Work(flops / job.devices, 0)} | _work(
            settings, job, trained_R, passes
        )


def _work(
    settings: schema.Settings, job: Job, lengths_R: np.ndarray, passes: int | None = None
) -> dict[str, roofline.Work]:
    prompt_R = np.arange(len(lengths_R)) // (
        1 if settings.environment.name else settings.rollout.group_size
    )
    prompts_P = np.full(prompt_R[-1] + 1, job.prompt_tokens)
    return roofline.of_step(
        settings, job, job.method(settings).samplers, prompts_P, prompt_R, lengths_R, passes=passes
    )


def _roofline(settings: schema.Settings, job: Job, chip: chips.Chip) -> dict[str, Any]:
    at_the_cap = _work(settings, job, np.full(settings.most_rows, settings.rollout.max_new_tokens))
    return {
        phase: {
            "seconds": work.seconds(chip),
            "bound_by": "arithmetic" if work.seconds(chip) == work.flops / chip.flops else "memory",
            "flops_per_chip": work.flops,
            "bytes_per_chip": work.bytes,
        }
        for phase, work in at_the_cap.items()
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
    """Finds a layout that is estimated to fit `budget`, here or on the smallest larger slice."""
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


def make(
    settings: schema.Settings, target: slices.Slice, given: Sequence[int] = ()
) -> dict[str, Any]:
    """Returns what plan.json holds. Of stages it is the worst one's, and `stages` has them all.

    `given` are responses' lengths, for one more estimate of a step's time.
    """
    if not settings.stages:
        return _of_run(settings, target, given)
    stages, plans = staging.resolve(settings), dict[str, dict[str, Any]]()
    for name, stage in stages.items():
        if stage.command == "write":
            plans[name] = {"command": "write", "note": _WRITING}
            continue
        _log.info("Planning the stage %s.", name)
        with staging.about_stage(name):
            own = _of_run(_with_stand_ins(stage, stages), target, given)
        for part in filter(None, (own, own["proposal"])):
            part["layout"] = {f"stages.{name}.{key}": size for key, size in part["layout"].items()}
        plans[name] = own | {"command": "train"}
    trained = [name for name, stage in stages.items() if stage.command == "train"]
    worst = max(trained, key=lambda name: (not plans[name]["fits"], plans[name]["bytes_per_chip"]))
    return plans[worst] | {"stage": worst, "stages": plans}


def _with_stand_ins(stage: Stage, stages: Stages) -> schema.Settings:
    """A stage's export has the shapes of the model that it descends from."""
    models = {value for key, value in stage.paths().items() if key.endswith(".model")}
    taken = sorted(set(stage.references().values()))

    def stand_in(name: str) -> str:
        origin = staging.first_hand(stages, name)
        others = {staging.first_hand(stages, other) for other in taken if other != name}
        if stages[name].command == "write" or origin not in models | others:
            return origin
        # Models of one name are held once, so these other weights get another spelling of it.
        files = source.open_model(origin)
        return f"{files.weights_folder}{'/' * (taken.index(name) + 2)}"

    return validation.resolve(stage.config(stand_in))

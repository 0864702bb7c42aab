"""Times opd_jax's compiled step on one workload, and then each of its phases."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import opd_jax
from benchmarks import workloads
from opd_jax.config import validation
from opd_jax.planning import chips, roofline
from opd_jax.rollout import sampler
from opd_jax.step import precision, program, score, update
from opd_jax.text import masks
from opd_jax.training.preparation import Setup, set_up
from opd_jax.training.trainer import Trainer


def setup_of(workload: workloads.Workload, scratch: Path, **overrides: Any) -> Setup:
    config = opd_jax.load_config(overrides=workload.settings(scratch) | overrides)
    jax.config.update("jax_enable_compilation_cache", False)
    return set_up(validation.resolve(config))


def prepare(workload: workloads.Workload, scratch: Path, **overrides: Any) -> tuple[Setup, Trainer]:
    setup = setup_of(workload, scratch, **overrides)
    return setup, Trainer(setup)


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return result, time.perf_counter() - started


def measure(trainer: Trainer, steps: int) -> dict[str, Any]:
    runs = [timed(trainer.start_step, step) for step in range(1, steps + 1)]
    return {
        "step_seconds": [seconds for _, seconds in runs],
        "tokens_per_step": [int(outputs.rollout.lengths_PG.sum()) for outputs, _ in runs],
        "compile_seconds": trainer.compile_seconds,
    }


def measure_phases(setup: Setup, trainer: Trainer) -> dict[str, float]:
    """Compiles the three phases apart, since one program has one clock."""
    seconds = {}

    def run(name: str, phase: Callable[..., Any], settings: Any, *arguments: Any) -> Any:
        bound = functools.partial(phase, settings=settings, dtype=setup.dtype)
        donated = (0,) if phase is update.update else ()
        with jax.set_mesh(setup.mesh), precision.numerics(setup.settings, setup.dtype):
            compiled = (
                jax.jit(bound, donate_argnums=donated)
                .lower(*arguments)
                .compile(program.compiler_options(setup.mesh))
            )
        if setup.job.platform != "cpu":  # The first call loads kernels.
            first = jax.block_until_ready(compiled(*arguments))
            arguments = (first[0], *arguments[1:]) if donated else arguments
        result, seconds[name] = timed(compiled, *arguments)
        return result

    settings, state, tables = setup.settings, trainer.state, trainer.tables
    prompts, seed, step, rate = trainer.inputs(1)
    key = program.step_key(seed, step)
    rollout = run(
        "rollout", sampler.sample, settings.rollout, state.student, prompts.student, key, tables
    )
    targets = run(
        "score", score.score, settings, trainer.teacher, prompts.teacher, rollout.ids_PGT, tables
    )
    loss_mask = masks.loss_mask(tables, rollout.ids_PGT, rollout.lengths_PG)
    run(
        "update",
        update.update,
        settings,
        state,
        prompts.student,
        rollout,
        loss_mask,
        targets,
        tables,
        rate,
    )
    return seconds


def utilisation(setup: Setup, seconds: dict[str, float]) -> list[str]:
    """Each phase against the hardware's limit: a known chip's rates, or a measured product's."""
    rollout = setup.settings.rollout
    prompts_P = np.array([len(example.student_ids) for example in setup.prompts.for_step(1)])
    responses_PG = np.full((rollout.prompts, rollout.group_size), rollout.max_new_tokens)
    work = roofline.of_step(setup.settings, setup.job, prompts_P, responses_PG)
    chip = chips.KNOWN.get(jax.devices()[0].device_kind)
    flops = chip.flops if chip else _product_flops(setup.dtype)
    shares = ", ".join(f"{n} {work[n].flops / flops / seconds[n]:.0%}" for n in seconds)
    floor = sum(phase.flops for phase in work.values()) / flops
    lines = [f"the arithmetic alone takes {floor:.1f} s at {flops / 1e9:.0f} GFLOP/s: {shares}"]
    if chip:
        share = work["rollout"].bytes / chip.memory_bytes_per_second / seconds["rollout"]
        lines.append(f"decoding takes {share:.0%} of the memory's bandwidth")
    return lines


def _product_flops(dtype: Any, size: int = 2048) -> float:
    matrix, product = jax.numpy.ones((size, size), dtype), jax.jit(jax.numpy.matmul)
    return 2 * size**3 / min(timed(product, matrix, matrix)[1] for _ in range(10))

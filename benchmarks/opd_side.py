"""Times opd_jax's compiled step on one workload, and then each of its phases."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import opd_jax
from benchmarks import workloads
from opd_jax.config import validation
from opd_jax.planning import chips
from opd_jax.planning import roofline
from opd_jax.selfcheck import phases
from opd_jax.selfcheck.results import timed
from opd_jax.setup.task import Setup, set_up
from opd_jax.training.trainer import Trainer


def setup_of(workload: workloads.Workload, scratch: Path, **overrides: Any) -> Setup:
    config = opd_jax.load_config(overrides=workload.settings(scratch) | overrides)
    jax.config.update("jax_enable_compilation_cache", False)
    return set_up(validation.resolve(config))


def prepare(workload: workloads.Workload, scratch: Path, **overrides: Any) -> tuple[Setup, Trainer]:
    setup = setup_of(workload, scratch, **overrides)
    return setup, Trainer(setup)


def measure(trainer: Trainer, steps: int) -> dict[str, Any]:
    runs = [timed(trainer.start_step, step) for step in range(1, steps + 1)]
    return {
        "step_seconds": [seconds for _, seconds in runs],
        "tokens_per_step": [int(outputs.rollout.lengths_PG.sum()) for outputs, _ in runs],
        "compile_seconds": trainer.compile_seconds,
    }


def measure_phases(setup: Setup, trainer: Trainer) -> tuple[dict[str, float], np.ndarray]:
    """Returns each phase's seconds, and the responses' lengths. It uses up the trainer's state."""
    jitted = phases.jitted(setup.settings, setup.job.student, setup.mesh, setup.dtype)
    teacher: Any = trainer.teacher
    operands = phases.Operands(trainer.state, teacher, trainer.tables, trainer.inputs(1))
    programs = phases.compiled(jitted, operands, setup.mesh)
    with jax.set_mesh(setup.mesh):
        if setup.job.platform != "cpu":  # The first call loads kernels.
            operands = operands._replace(state=phases.run(programs, operands)[0])
        _, outputs, seconds = phases.run(programs, operands)
    return seconds, np.asarray(outputs.rollout.lengths_PG)


def utilisation(setup: Setup, seconds: dict[str, float], responses_PG: np.ndarray) -> list[str]:
    """Each phase against the hardware's limit: a known chip's rates, or a measured product's."""
    prompts_P = np.array([len(example.student_ids) for example in setup.prompts.for_step(1)])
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

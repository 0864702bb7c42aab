"""Times opd_jax's compiled step on one workload, and then each of its phases."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import opd_jax
from benchmarks import workloads
from opd_jax.config import validation
from opd_jax.rollout import sampler
from opd_jax.step import program, score, update
from opd_jax.text import masks
from opd_jax.training.preparation import Setup, set_up
from opd_jax.training.trainer import Trainer


def prepare(workload: workloads.Workload, scratch: Path, **overrides: Any) -> tuple[Setup, Trainer]:
    data = scratch / "prompts.jsonl"
    data.write_text("".join(f'{{"prompt": "{prompt}"}}\n' for prompt in workloads.PROMPTS))
    config = opd_jax.load_config(
        overrides={
            "student.model": workload.student,
            "teacher.model": workload.teacher,
            "data.source": str(data),
            "precision.compute": "float32",
            "rollout.prompts": len(workloads.PROMPTS),
            "rollout.group_size": workload.group_size,
            "rollout.max_new_tokens": workload.new_tokens,
            "rollout.top_p": workloads.TOP_P,
            "rollout.ignore_stop": True,
            "optimizer.learning_rate": workloads.LEARNING_RATE,
            "eval.every": 0,
            **overrides,
        }
    )
    jax.config.update("jax_enable_compilation_cache", False)
    setup = set_up(validation.resolve(config))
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
        with jax.set_mesh(setup.mesh):
            compiled = (
                jax.jit(bound, donate_argnums=donated)
                .lower(*arguments)
                .compile(program.compiler_options(setup.mesh))
            )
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

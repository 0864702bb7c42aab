"""Times opd_jax's compiled step on one workload, and then each of its phases."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import opd_jax
from benchmarks import workloads
from opd_jax.compiling import Program
from opd_jax.config import validation
from opd_jax.data.examples import prompt_pair
from opd_jax.planning import chips, roofline
from opd_jax.sampling.generator import Generator
from opd_jax.selfcheck import phases
from opd_jax.selfcheck.results import timed
from opd_jax.setup.task import Task, set_up
from opd_jax.step.learn import StepOutputs
from opd_jax.training.trainer import Trainer
from opd_jax.types import Batch


def task_of(workload: workloads.Workload, scratch: Path, **overrides: Any) -> Task:
    config = opd_jax.load_config(overrides=workload.settings(scratch) | overrides)
    jax.config.update("jax_enable_compilation_cache", False)
    return set_up(validation.resolve(config))


class Run:
    """This is a task and its trainer, with no workdir, logs or graders."""

    def __init__(self, task: Task) -> None:
        no_graders: Any = {task.name: None}
        self.task, self.trainer = task, Trainer([task], None, no_graders)
        # The first step reports it.
        self.compile_seconds = 0.0

    def step(self, number: int) -> StepOutputs:
        finished = self.trainer.step(number, self.task, number)
        self.compile_seconds += finished.scalars.get("perf/compile_seconds", 0)
        return finished.outputs

    def memory(self) -> Any:
        """Returns the compiler's account of the program that learns."""
        programs = self.task.method.at(1).programs(self.trainer.learner(self.task))
        return programs[-1].compile().memory_analysis()


def prepare(workload: workloads.Workload, scratch: Path, **overrides: Any) -> Run:
    return Run(task_of(workload, scratch, **overrides))


def measure(run: Run, steps: int) -> dict[str, Any]:
    timings = [timed(run.step, step) for step in range(1, steps + 1)]
    return {
        "step_seconds": [seconds for _, seconds in timings],
        "tokens_per_step": [int(outputs.rows.lengths_R.sum()) for outputs, _ in timings],
        "compile_seconds": run.compile_seconds,
    }


def sampling(task: Task, student: Generator, step: int) -> Program:
    """Returns the sampling of a step's prompts as a program of its own."""
    rollout, prompts = task.settings.rollout, [e.student_ids for e in task.data.for_step(step)]
    request = student.request(prompts, rollout, task.data.longest[0], range(len(prompts)))
    return student.program(rollout, request)


def timed_program(program: Program) -> tuple[Any, float]:
    """Leaves compiling and placing the arguments out of the seconds."""
    return timed(program.compile(), *program.placed_arguments())


def measure_phases(run: Run) -> tuple[dict[str, float], np.ndarray]:
    """Returns each phase's seconds, and the responses' lengths."""
    task, seconds = run.task, {}
    prompts = prompt_pair(task.data.for_step(1), task.data.longest)
    for _ in range(1 if task.job.platform == "cpu" else 2):  # The first call loads kernels.
        learner = run.trainer.learner(task, 1)
        (rows, _), seconds["rollout"] = timed_program(sampling(task, learner.student, 1))
        batch = Batch(prompts, rows)
        _, seconds["score"] = timed_program(phases.scoring(learner, batch))
        (run.trainer.state, _), both = timed_program(phases.learning(learner, batch))
        seconds["update"] = both - seconds["score"]
    return seconds, np.asarray(rows.lengths_R)


def utilisation(task: Task, seconds: dict[str, float], responses_R: np.ndarray) -> list[str]:
    """Each phase against the hardware's limit: a known chip's rates, or a measured product's."""
    prompts_P = np.array([len(example.student_ids) for example in task.data.for_step(1)])
    prompt_R = np.arange(len(responses_R)) // task.settings.rollout.group_size
    lengths = prompts_P, prompt_R, responses_R
    work = roofline.of_step(task.settings, task.job, task.method.samplers, *lengths)
    chip = chips.KNOWN.get(jax.devices()[0].device_kind)
    flops = chip.flops if chip else _product_flops(task.backend.dtype)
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

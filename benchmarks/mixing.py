"""What `mix_tasks` costs: two mixed steps, beside the same rows in one step of each task."""

import argparse
import itertools
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import opd_jax
from benchmarks import compare, random_models, workloads
from opd_jax.config import validation
from opd_jax.setup.task_set import TaskSet
from opd_jax.training.trainer import Finished, Trainer


def _steps(scratch: Path, is_mixed: bool) -> Iterator[list[Finished]]:
    workload = workloads.random_pair(scratch, group_size=16, new_tokens=128)
    given = {"mix_tasks": is_mixed, "tasks.a.weight": 1}
    config = opd_jax.load_config(overrides=workload.settings(scratch) | given)
    config.tasks.b = {"teacher": {"model": scratch / "other"}}
    tasks = TaskSet(validation.resolve(config))
    no_graders: Any = dict.fromkeys("ab")
    trainer = Trainer([*tasks], None, no_graders, tasks.mixture())
    for step in itertools.count(1):
        yield trainer.mixed_step(step) if is_mixed else [trainer.step(step, *tasks.at(step))]


def _measure(scratch: Path, rounds: int) -> str:
    sides, ratios = [_steps(scratch, is_mixed) for is_mixed in (False, True)], []
    for _ in range(1 + rounds):  # In turns, since a shared machine's speed drifts.
        both = [[next(side), next(side)] for side in sides]
        seconds = [sum(parts[0].seconds for parts in steps) for steps in both]
        ratios.append(seconds[1] / seconds[0])
    passes = [sum(int(p.collected.decoded.passes) for s in steps for p in s) for steps in both]
    listed = ", ".join(f"{ratio:.2f}" for ratio in ratios[1:])
    return (
        f"Mixed steps take {statistics.median(ratios[1:]):.2f} times as long as steps in turn "
        f"(the median of {listed}), and {passes[1]} passes for their {passes[0]}."
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=7)


def run(options: argparse.Namespace, scratch: Path) -> Iterator[str]:
    compare.in_fresh_process(random_models.write_narrow, scratch, 8192, (192, 256))
    shutil.copytree(scratch / "teacher", scratch / "other")
    yield compare.in_fresh_process(_measure, scratch, options.rounds)

"""What the signals add to a step: in whole steps that take turns, and timed on their own."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import compare, opd_side, random_models, workloads
from opd_jax.compiling import Program
from opd_jax.data.examples import prompt_pair
from opd_jax.packing import packed
from opd_jax.selfcheck.results import timed
from opd_jax.step import score, signals
from opd_jax.step.spec import StepSpec
from opd_jax.text.masks import TokenTables
from opd_jax.tracking import metrics
from opd_jax.types import Batch


def _signals(
    spec: StepSpec, models: Any, tables: TokenTables, batch: Batch, outputs: Any, hidden: Any
) -> Any:
    ours, theirs = (score.student_head(model, tables, spec.backend.dtype) for model in models)
    checks = signals.SpotChecks(spec, tables, batch.rows, ours, theirs)
    return (
        packed(lambda packs: checks(packs, *map(packs.student.take, hidden)), batch, spec.packing),
        signals.of_tokens(batch.rows, outputs.teacher_logprobs_RT, outputs.loss_mask_RT),
    )


def alone(run: opd_side.Run) -> float:
    """The same calls at the same shapes, on random hidden states. Steps vary by more than this."""
    task, outputs = run.task, run.step(1)
    learner, shape = run.trainer.learner(task), outputs.rows.ids_RT.shape
    models = learner.state.student, learner.frozen["teacher"]
    batch = Batch(prompt_pair(task.data.for_step(1), task.data.longest), outputs.rows)
    hidden = [jax.random.normal(jax.random.key(0), (*shape, m.architecture.width)) for m in models]
    arguments = models, learner.tables, batch, outputs, hidden
    program = Program(_signals, learner.spec, task.mesh, arguments)
    seconds = [
        opd_side.timed_program(program)[1]
        + timed(metrics.of_text, task.pair.student.chat, outputs.rows)[1]
        for _ in range(4)
    ]
    return statistics.median(seconds[1:])


def _measure(name: str, scratch: Path, steps: int) -> str:
    workload = workloads.workload(name, scratch)
    sides = [opd_side.prepare(workload, scratch, **{"log.signals": on}) for on in (False, True)]
    own = alone(sides[1])
    turns = [[opd_side.measure(run, 1)["step_seconds"][0] for run in sides] for _ in range(steps)]
    without, with_signals = (statistics.median(seconds) for seconds in zip(*turns, strict=True))
    listed = "; ".join(f"{off:.1f} and {on:.1f}" for off, on in turns)
    return (
        f"{name}: steps without and with signals of {listed} s: {with_signals / without - 1:+.1%} "
        f"by the medians. Alone they take {own:.2f} s, {own / without:.1%} of a step."
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", nargs="*", default=["smol", "long"])
    parser.add_argument("--steps", type=int, default=3)


def run(options: argparse.Namespace, scratch: Path) -> Iterator[str]:
    compare.in_fresh_process(random_models.write, "long", scratch)
    for name in options.workload:
        yield compare.in_fresh_process(_measure, name, scratch, options.steps)

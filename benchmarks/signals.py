"""What the signals add to a step: in whole steps that take turns, and timed on their own."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks import compare, opd_side, random_models, workloads
from opd_jax.setup.task import Setup
from opd_jax.step import heads
from opd_jax.step import microbatches
from opd_jax.step import signals
from opd_jax.step import signals
from opd_jax.tracking import metrics
from opd_jax.training.trainer import Trainer


def _alone(setup: Setup, trainer: Trainer) -> float:
    """The same calls at the same shapes, on random hidden states. Steps vary by more than this."""
    settings, outputs = setup.settings, trainer.run_step(1).outputs
    cap = settings.rollout.max_new_tokens

    @jax.jit
    def signals(student, teacher, tables, outputs, hidden):
        ours = heads.of_student(student, tables, setup.dtype)
        theirs = heads.of_teacher(teacher, tables, setup.dtype)

        def of_rows(_, ids_BT, lengths_B, student_BTD, teacher_BTD):
            at_probes = signals.at(teacher_BTD, signals.positions(ids_BT, lengths_B))
            probed = signals.of_teacher(theirs, at_probes, settings.objective.k, 1.0)
            sums = signals.sums(ours, student_BTD, ids_BT, lengths_B, probed, None, 1.0)
            return jax.tree.map(lambda total: jnp.full(len(ids_BT), total), sums)

        rollout, tokens = outputs.rollout, settings.train.microbatch_tokens
        return (
            microbatches.map_responses(
                of_rows, rollout.ids_PGT, tokens, rollout.lengths_PG, *hidden
            ),
            signals.measure(
                rollout, outputs.teacher_logprobs_PGT, outputs.loss_mask_PGT, None
            ),
        )

    models, rows = (trainer.state.student, trainer.teacher), outputs.rollout.lengths_PG.shape
    hidden = [
        jax.random.normal(jax.random.key(0), (*rows, cap, m.architecture.width)) for m in models
    ]
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready(signals(*models, trainer.tables, outputs, hidden))
        metrics.of_text(setup.pair.student.chat, outputs.rollout)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def _run(name: str, scratch: Path, steps: int) -> str:
    workload = workloads.workload(name, scratch)
    sides = [opd_side.prepare(workload, scratch, **{"log.signals": on}) for on in (False, True)]
    alone = _alone(*sides[1])
    turns = [[opd_side.measure(t, 1)["step_seconds"][0] for _, t in sides] for _ in range(steps)]
    without, with_signals = (statistics.median(seconds) for seconds in zip(*turns, strict=True))
    listed = "; ".join(f"{off:.1f} and {on:.1f}" for off, on in turns)
    return (
        f"{name}: steps without and with signals of {listed} s: {with_signals / without - 1:+.1%} "
        f"by the medians. Alone they take {alone:.2f} s, {alone / without:.1%} of a step."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="*", default=["smol", "long"])
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare.in_fresh_process(random_models.write, "long", Path(folder))
        for name in options.workload:
            print(compare.in_fresh_process(_run, name, Path(folder), options.steps), flush=True)


if __name__ == "__main__":
    main()

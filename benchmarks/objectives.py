"""Step time and memory of each objective on `long`, and TRL beside `reverse_kl`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import compare, random_models, workloads
from opd_jax.config import schema

# Each is an objective's name, and then perhaps a support.
CASES = (*schema.OBJECTIVES, "topk/student")
TRL_MICROBATCH = compare.TRL_MICROBATCHES["long"][-1]


def _measure(case: str, scratch: Path) -> dict[str, Any]:
    compare.hide_pytorch()
    from benchmarks import opd_side, update_memory

    name, _, support = case.partition("/")
    overrides = {"objective.name": name, "objective.support": support or "teacher"}
    run = opd_side.prepare(workloads.workload("long", scratch), scratch, **overrides)
    result = opd_side.measure(run, steps=1) | {"peak_gb": compare.peak_gb()}
    size = run.task.pair.student.architecture.vocabulary
    return result | {"scratch": [update_memory.scratch_bytes(run.task, n * size) for n in (1, 2)]}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cases", nargs="*", default=CASES, metavar="NAME[/SUPPORT]")
    parser.add_argument("--alone", action="store_true", help="leave out TRL, whose side is slow")


def run(options: argparse.Namespace, scratch: Path) -> Iterator[str]:
    workload = workloads.workload("long", scratch)
    compare.in_fresh_process(random_models.write, "long", scratch)
    for case in options.cases:
        ours = compare.in_fresh_process(_measure, case, scratch)
        single, double = ours["scratch"]
        yield (
            f"{compare.line(case, ours, workload)}; scratch {single / 1e6:.0f} MB, "
            f"{double / single - 1:+.1%} with twice the vocabulary"
        )
        # Straight after, since a shared machine's speed drifts.
        if case == "reverse_kl" and not options.alone:
            theirs = compare.in_fresh_process(compare.run_peer, "long", scratch, TRL_MICROBATCH)
            ratio = compare.ratio(ours, theirs)
            yield f"{compare.line('TRL', theirs, workload)}; ours is {ratio:.1f} times as fast"

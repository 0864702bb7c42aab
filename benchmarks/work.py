"""Counts the work of the paper's recipe on `early` and `late`, at a sixteenth of their lengths.

Counts depend on the lengths and the settings, and not on the models or the machine's speed.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import opd_jax
from benchmarks import random_models, workloads
from opd_jax.models import decoding
from opd_jax.selfcheck import chain

CAP = chain.CAP // 16
# The problems of configs/math.py's benchmarks.
_SOURCES = {"math": 500, "aime24": 30, "aime25": 30, "minerva": 272, "olympiad": 675}
_COUNTS = (
    "rollout/length",
    "perf/decode_steps",
    "perf/slot_use",
    "eval/decode_steps",
    "perf/padding",
)


def _problems(path: Path, count: int) -> str:
    rows = (
        {"prompt": f"{path.stem[0]}{path.stem[-1]}{number}", "answer": "1"}
        for number in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _count(pair: workloads.Workload, scratch: Path, steps: int) -> dict[str, float]:
    # Only a CPU moves the last responses to fewer slots.
    decoding.SHORTEST_TAIL = CAP + 1
    common = pair.settings(scratch) | {
        "steps": steps,
        "data.source": _problems(scratch / "train.jsonl", 1024),
        "rollout.prompts": 16,
        "train.updates_per_rollout": 2,
        "train.microbatch_tokens": CAP,
        "log.tensorboard": False,
    }

    def config(changes: dict[str, Any]) -> Any:
        return opd_jax.load_config(overrides=common | changes)

    sources = [_problems(scratch / f"{name}.jsonl", size) for name, size in _SOURCES.items()]
    evaluating = {"eval.every": steps, "eval.sources": ",".join(sources), "eval.samples": 1}
    usual = opd_jax.train(config(evaluating | {"data.holdout": 64}), scratch / "usual").metrics
    padded = opd_jax.train(config({"train.length_buckets": 1}), scratch / "padded").metrics
    counts = {name: _mean(usual, name) for name in _COUNTS}
    return counts | {"perf/padding, as on a TPU": _mean(padded, "perf/padding")}


def _mean(rows: list[dict[str, Any]], name: str) -> float:
    return statistics.mean(row[name] for row in rows if name in row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="*", choices=chain.WORKLOADS, default=chain.WORKLOADS)
    parser.add_argument("--steps", type=int, default=8)
    options, lines = parser.parse_args(), []
    for name in options.workload:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            pair = workloads.random_pair(scratch, 8, CAP, lengths=name)
            random_models.write_narrow(scratch, 1280, (16, 16), layers=1)
            random_models.make_chain(pair)
            counts = _count(pair, scratch, options.steps)
        lines += [name, *(f"  {label:<28}{count:>10.5g}" for label, count in counts.items())]
    print(f"Means over {options.steps} steps of 128 responses, under a cap of {CAP}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

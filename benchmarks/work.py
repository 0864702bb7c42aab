"""Counts the work of the paper's recipe on `early` and `late`, at a sixteenth of their lengths.

Counts depend on the lengths and the settings, and not on the models or the machine's speed.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import compare, random_models, workloads
from opd_jax.selfcheck import chain

CAP = chain.CAP // 16
# The problems of configs/math.py's benchmarks.
_BENCHMARKS = {"math": 500, "aime24": 30, "aime25": 30, "minerva": 272, "olympiad": 675}
_COUNTS = "rollout/length", "perf/decode_steps", "perf/slot_use", "perf/padding"


def _problems(path: Path, count: int) -> str:
    rows = ({"prompt": f"{path.stem[-2:]}{number}", "answer": "1"} for number in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _train(pair: workloads.Workload, steps: int, changes: dict[str, Any]) -> list[dict[str, Any]]:
    import jax

    import opd_jax

    # One CPU device alone would move the last responses to fewer slots, as no accelerator does.
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sources = [_problems(scratch / f"{name}.jsonl", n) for name, n in _BENCHMARKS.items()]
        settings = pair.settings(scratch) | {
            "steps": steps,
            "data.source": _problems(scratch / "train.jsonl", 1024),
            "data.holdout": 64,
            "rollout.prompts": 16,
            "train.updates_per_rollout": 2,
            "train.microbatch_tokens": CAP,
            "eval.every": steps,
            "eval.sources": ",".join(sources),
            "log.tensorboard": False,
        }
        config = opd_jax.load_config(overrides=settings | changes)
        return opd_jax.train(config, scratch / "run").metrics


def _mean(rows: list[dict[str, Any]], name: str) -> float:
    return statistics.mean(row[name] for row in rows if name in row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="*", choices=chain.WORKLOADS, default=chain.WORKLOADS)
    parser.add_argument("--steps", type=int, default=8)
    options, lines = parser.parse_args(), []
    as_on_a_tpu = {"train.length_buckets": 1, "eval.every": 0, "eval.sources": ""}
    for name in options.workload:
        with tempfile.TemporaryDirectory() as folder:
            pair = workloads.random_pair(Path(folder), 8, CAP, lengths=name)
            compare.in_fresh_process(random_models.write_narrow, Path(folder), 2048, (16, 16), 0, 1)
            compare.in_fresh_process(random_models.make_chain, pair)
            rows = compare.in_fresh_process(_train, pair, options.steps, {})
            padded = compare.in_fresh_process(_train, pair, options.steps, as_on_a_tpu)
        lines += [name, *(f"  {count:<20}{_mean(rows, count):>8.4g}" for count in _COUNTS)]
        lines[-1] += f", or {_mean(padded, 'perf/padding'):.4g} with one length, as on a TPU"
        lines.append(f"  {'eval/decode_steps':<20}{_mean(rows, 'eval/decode_steps'):>8.0f}")
    print(
        f"Means over {options.steps} steps of 128 responses, under a cap of {CAP}", *lines, sep="\n"
    )


if __name__ == "__main__":
    main()

"""Step time and memory with adapters, beside full fine-tuning."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import compare, workloads


def _run(rank: int, scratch: Path) -> dict[str, Any]:
    sys.modules["torch"] = None  # type: ignore[assignment]
    from benchmarks import opd_side

    workload = workloads.workload("smol", scratch)
    run = opd_side.prepare(workload, scratch, **{"lora.rank": rank})
    account = run.memory()
    sizes = {"held": account.argument_size_in_bytes, "scratch": account.temp_size_in_bytes}
    return opd_side.measure(run, compare.OUR_STEPS) | sizes | {"peak_gb": compare.peak_gb()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[16, 64])
    with tempfile.TemporaryDirectory() as folder:
        workload, runs = workloads.workload("smol", Path(folder)), {}
        for rank in (0, *parser.parse_args().ranks):
            run = runs[rank] = compare.in_fresh_process(_run, rank, Path(folder))
            print(
                f"{compare.line(f'rank {rank}' if rank else 'full', run, workload)}; "
                f"held {run['held'] / 1e9:.2f} GB, scratch {run['scratch'] / 1e9:.2f} GB; "
                f"{compare.ratio(runs[0], run):.0%} of the "
                f"time and {run['peak_gb'] / runs[0]['peak_gb']:.0%} of the memory",
                flush=True,
            )


if __name__ == "__main__":
    main()

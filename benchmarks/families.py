"""Times a step of a small mixture of experts and a small Qwen3.5 beside TRL, on the same models.

The mixture also runs beside the dense model that has as many weights as its active experts.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import compare, random_models, workloads

NAMES = ("dense", "moe", "qwen3_5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--alone", action="store_true", help="leave out TRL")
    options, ours = parser.parse_args(), {}
    for name in options.case:
        with tempfile.TemporaryDirectory() as folder:
            scratch = Path(folder)
            workload = workloads.workload(name, scratch)
            compare.in_fresh_process(random_models.write, name, scratch)
            ours[name] = compare.in_fresh_process(compare.run_ours, name, scratch)
            phases = ", ".join(
                f"{key} {value:.1f} s" for key, value in ours[name]["phases"].items()
            )
            print(compare.line(f"{name}, opd_jax", ours[name], workload), f"({phases})", flush=True)
            for rows in () if options.alone else compare.TRL_MICROBATCHES.get(name, ()):
                theirs = compare.in_fresh_process(compare.run_peer, name, scratch, rows)
                line = compare.line(f"{name}, TRL with {rows} rows", theirs, workload)
                print(line, f"({compare.ratio(ours[name], theirs):.2f} times our step)", flush=True)
    if {"dense", "moe"} <= ours.keys():
        print(f"Experts take {compare.ratio(ours['dense'], ours['moe']):.2f} times the dense step.")


if __name__ == "__main__":
    main()

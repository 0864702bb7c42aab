"""Runs one of the benchmarks that docs/performance.md describes: `make bench ARGS="CASE ..."`.

A case is a module. Its `run(options, scratch)` yields lines to print, and it may have
`add_options(parser)`.
"""

import argparse
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

CASES = {
    "compare": "a step beside TRL's, on a CPU or a GPU; the default",
    "families": "the same for a mixture of experts and for Qwen3.5",
    "sampling": "sampling alone, beside transformers and llama.cpp",
    "objectives": "each objective's time and memory",
    "lora": "adapters beside full fine-tuning",
    "int8": "what int8 does to the loss and the gradient",
    "shapes": "uneven lengths, a high cap and long prompts",
    "work": "counts of passes and padding",
    "drafting": "sampling with and without drafted tokens",
    "mixing": "steps that mix two tasks, beside steps in turn",
    "signals": "what the logged signals cost",
    "environments": "how long the device waits for environments",
    "startup": "the time to the first step, and between steps",
    "growth": "memory against length, and over a long run",
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Imports only the case that is named, since some start JAX and others must not."""
    is_named = arguments and not arguments[0].startswith("-")
    name, *rest = arguments if is_named else ["compare", *arguments]
    listing = "\n".join(f"  {case:<14}{text}" for case, text in CASES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        epilog=f"cases, each with its own --help:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if name not in CASES:
        parser.exit(2, f"There is no case {name}. Choose one of these:\n{listing}\n")
    if name != "compare":
        os.environ["JAX_PLATFORMS"] = "cpu"
    case = importlib.import_module(f"benchmarks.{name}")
    parser.prog, parser.description = f"{parser.prog} {name}", case.__doc__
    if hasattr(case, "add_options"):
        case.add_options(parser)
    return parser.parse_args(rest, argparse.Namespace(run=case.run))


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        for line in options.run(options, Path(scratch)):
            print(line, flush=True)


if __name__ == "__main__":
    # transformers would draw a bar among the figures for each model that it saves or loads.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Some cases train random models, whose logs and samples would bury the figures.
    logging.getLogger("opd_jax").setLevel(logging.ERROR)
    main(sys.argv[1:])

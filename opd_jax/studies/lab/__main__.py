"""This is the command line: `python -m opd_jax.studies.lab`."""

import argparse
import json
import sys
from collections.abc import Sequence

from opd_jax import storage
from opd_jax.errors import UserError, report_failure, suggestion
from opd_jax.studies.lab import arms, site
from opd_jax.studies.lab.protocol import FULL, QUICK, QUICK_ARMS, Protocol
from opd_jax.workdir import lock
from opd_jax.workdir import paths as workdirs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m opd_jax.studies.lab",
        description="Tests the papers' claims on tiny models. The same command resumes.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="a smaller map and four arms, in minutes")
    add("--arms", metavar="A,B", help="only these arms, and the models that they need")
    add("--workers", type=int, metavar="N", help="default: one for each core, up to 8")
    add("--workdir", metavar="DIR", help="default: runs/lab, or runs/lab-quick")
    return parser


def _chosen(options: argparse.Namespace) -> list[str]:
    if options.arms is None:
        return ["student", "teacher", *QUICK_ARMS] if options.quick else list(arms.ARMS)
    names = [name.strip() for name in options.arms.split(",")]
    for name in names:
        if name not in arms.ARMS:
            raise UserError(f"There is no arm {name!r}. {suggestion(name, arms.ARMS)}")
    return names


def _run(options: argparse.Namespace, protocol: Protocol) -> None:
    names = _chosen(options)
    folder = workdirs.locate(options.workdir or f"runs/lab{'-quick' * options.quick}", "")
    if not storage.on_disk(folder):
        raise UserError("The lab writes thousands of small files. Give it a local --workdir.")
    # Imported late, so a bad flag is told at once.
    from opd_jax.studies.lab import grid, report

    cores = len(grid.cores())
    workers = min(cores, 8) if options.workers is None else options.workers
    if not 1 <= workers <= cores:
        raise UserError(f"--workers is {workers}. Each takes a core, so give 1 to {cores}.")
    with lock.held(folder), storage.explaining_full_disk(folder):
        lab = site.Site(folder, protocol)
        lab.prepare()
        print(f"Each model's and arm's progress is in {folder / 'logs'}", file=sys.stderr)
        grid.run(lab, names, workers, announce=lambda line: print(line, file=sys.stderr))
        results = report.read(lab)
        tables = report.as_markdown(results)
        storage.write_whole(folder / "results.json", json.dumps(storage.strict(results), indent=2))
        storage.write_whole(folder / "results.md", tables)
    print(f"{tables}\nWrote results.md and results.json to {folder}")


def main(arguments: Sequence[str] | None = None, protocol: Protocol | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _run(options, protocol or (QUICK if options.quick else FULL))
    except (Exception, KeyboardInterrupt) as error:
        return report_failure(error, "Interrupted. The same command resumes.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

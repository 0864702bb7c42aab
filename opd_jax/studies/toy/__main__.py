"""This is the command line: `python -m opd_jax.studies.toy`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from opd_jax import storage
from opd_jax.errors import UserError, report_failure
from opd_jax.studies.toy.settings import Settings
from opd_jax.workdir import lock
from opd_jax.workdir import paths as workdirs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m opd_jax.studies.toy",
        description="Measures how future rewards add to the variance of distillation's gradient.",
        allow_abbrev=False,
    )
    parser.add_argument("--workdir", default="runs/toy", metavar="DIR", help="default: %(default)s")
    return parser


def _run(workdir: Path, settings: Settings) -> None:
    # Imported late, so a bad flag or workdir is told at once.
    from opd_jax.studies.toy import figures, report, study

    results = study.run(settings, announce=lambda line: print(line, file=sys.stderr))
    summary = report.summarise(results, settings)
    print(report.as_tables(summary))
    drawn = {
        "variance.png": figures.variance_curves(results, settings),
        "states.png": figures.heat_maps(results, settings),
        "horizon.png": figures.horizon_growth(summary, settings),
    }
    try:
        storage.write_whole(workdir / "results.json", report.as_json(summary))
        for name, figure in drawn.items():
            figure.savefig(workdir / name, dpi=130)
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename2 or error.filename or workdir}: {error.strerror}. "
            "Give a --workdir that you can write to."
        ) from error
    print(f"Wrote results.json, {', '.join(drawn)} to {workdir}")


def main(arguments: Sequence[str] | None = None, settings: Settings | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        workdir = workdirs.locate(options.workdir, origin="")
        with lock.held(workdir):
            _run(workdir, settings or Settings())
    except (Exception, KeyboardInterrupt) as error:
        return report_failure(error, "Interrupted.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

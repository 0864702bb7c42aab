"""Sets up every task of every stage that can be checked now. No weights are fetched."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from opd_jax.config import schema, validation
from opd_jax.config import stages as staging
from opd_jax.doctoring.case import Case
from opd_jax.doctoring.findings import Finding
from opd_jax.models import pair
from opd_jax.setup import task
from opd_jax.setup.task_set import TaskSet
from opd_jax.workdir import ledger as ledgers

# What these modules log in a set-up, the static checks say as findings.
_REPEATED = ("opd_jax.text.matching", pair.__name__, task.__name__)


def open_all(settings: schema.Settings, workdir: Path) -> tuple[list[Case], list[Finding]]:
    """The cases, and a finding for each stage that is left out."""
    if not settings.stages:
        return _of_run(settings, ""), []
    stages, ledger = staging.resolve(settings), ledgers.read(workdir)
    made = {n: ledger.output(ledger.begun[n]) for n in ledger.finished} if ledger else {}
    cases, left = [], []
    for name, stage in stages.items():
        missing = sorted({other for other in stage.references().values() if not made.get(other)})
        if stage.command == "train" and not missing:
            with staging.about_stage(name):
                cases += _of_run(validation.resolve(stage.config(made.get)), name)
            continue
        message = f"The stage {name} was not checked: it trains nothing."
        if stage.command == "train":
            message = (
                f"The stage {name} was not checked: it needs the output of {' and '.join(missing)}"
                f", which {workdir} does not hold yet. Run doctor again once it does."
            )
        left.append(Finding("stage_left", "info", message, {}, {"needs": missing}, stage=name))
    return cases, left


def _of_run(settings: schema.Settings, stage: str) -> list[Case]:
    # A machine that could not hold the optimiser may still hold the models.
    unchecked = dataclasses.replace(settings.mesh, check_memory=False)
    with _quiet():
        setups = TaskSet(dataclasses.replace(settings, mesh=unchecked)).setups.values()
    return [Case(setup, stage, settings.mesh.check_memory) for setup in setups]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    def nothing(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _REPEATED):
            logger.addFilter(nothing)
            stack.callback(logger.removeFilter, nothing)
        yield

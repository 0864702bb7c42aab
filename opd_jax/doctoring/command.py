"""`doctor` makes static checks and then a few rollouts, and does not train."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from opd_jax import hosts, keeping, storage
from opd_jax.config import schema, validation
from opd_jax.config import stages as staging
from opd_jax.doctoring import (
    accuracy,
    behaviour,
    distributions,
    findings,
    forbidden,
    measuring,
    static,
)
from opd_jax.doctoring.case import Case, Gathered
from opd_jax.doctoring.findings import DoctorResult, Finding
from opd_jax.doctoring.gathering import Gatherer
from opd_jax.errors import UserError, printable, redacted
from opd_jax.grading import GraderPool
from opd_jax.models import pair
from opd_jax.planning import memory
from opd_jax.setup import devices, task
from opd_jax.setup.devices import session
from opd_jax.setup.task_set import TaskSet
from opd_jax.sources import data_written
from opd_jax.workdir import ledger as ledgers
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir import record

_log = logging.getLogger(__name__)

_RESPONSES = "doctor_responses.jsonl"
_SAVED_SCORES = ("student_logprobs", "teacher_logprobs", "loss_mask")
# What these modules log, the checks say as findings.
_REPEATED = ("opd_jax.text.matching", pair.__name__, task.__name__, data_written.__name__)


def doctor(
    config: ConfigDict | Mapping[str, Any], workdir: str | Path | None = None
) -> DoctorResult:
    """Checks the student, the teacher and the task without training, and returns a `DoctorResult`.

    It prints its findings and writes `doctor.json`. It can run beside a job in the same workdir.
    """
    settings = validation.resolve(config)
    workdir = workdirs.locate(workdir, settings.origin)
    with session(workdir):
        record.require_hosts_settings_agree(settings)
        _require_writable(workdir)
        opened, found = _open_all(settings, workdir)
        by_case = [(case, static.check(case)) for case in opened]
        # A fault that is known already may spare the user a download.
        early = [f for case, own in by_case for f in _placed(case, own) if f.severity != "info"]
        if early and not all(case.settings.doctor.static_only for case in opened):
            _log.info("Before any weights are read:\n%s", findings.of_findings(_ranked(early)))

        measurements, rows = [], list[dict[str, Any]]()
        for case, own in by_case:
            if not case.settings.doctor.static_only:
                gathered = _gather(case)
                measured = measuring.measure(case, gathered)
                own = findings.updated(own, list(_judge(case, gathered, measured)))
                measurements.append(_place(case) | measured)
                rows += _rows(case, gathered)
            found += _placed(case, own)
        result = DoctorResult(_ranked(found), measurements, workdir / "doctor.json")
        _show(findings.of_result(result))
        _save(result, rows)
        return result


def _judge(case: Case, gathered: Gathered, measured: measuring.Measured) -> Iterator[Finding]:
    compared = measured.get("comparison")
    if compared:
        scored = gathered.by_writer[case.scored_writer]
        yield from forbidden.check(case, scored, distributions.is_related(compared))
        yield from distributions.check(case, compared)
    yield from behaviour.check(case, gathered, measured)
    is_same = compared and distributions.is_same(compared)
    yield from accuracy.check(case, gathered, measured, compares=not is_same)


def _gather(case: Case) -> Gathered:
    settings = case.settings
    mesh, dtype = case.task.mesh, case.task.backend.dtype
    for member in case.members if case.checks_memory else ():
        memory.require_sampling_fits(member.architecture, mesh, settings.rollout.tensor, dtype)
    place = "".join(f", for the {kind} {name}" for kind, name in _place(case).items())
    _log.info("Loading the models%s.", place)
    with contextlib.ExitStack() as stack:
        graders = stack.enter_context(GraderPool(settings.eval.grader, settings.eval.grade_seconds))
        # Adapters begin as no change, so the student needs none.
        student = stack.enter_context(devices.frozen(case.student, mesh, dtype))
        teacher = student
        if case.has_teacher and not case.shares_weights:
            int8 = settings.precision.int8_teacher
            teacher = stack.enter_context(devices.frozen(case.teacher, mesh, dtype, int8))
        stack.enter_context(_quiet())
        return Gatherer(case, student, teacher, graders)()


def _place(case: Case) -> dict[str, str]:
    return {kind: name for kind, name in (("stage", case.stage), ("task", case.task.name)) if name}


def _placed(case: Case, found: Sequence[Finding]) -> list[Finding]:
    return [finding.placed(case.stage, case.task.name) for finding in found]


def _ranked(found: Sequence[Finding]) -> list[Finding]:
    return sorted(found, key=lambda finding: findings.SEVERITIES.index(finding.severity))


def _rows(case: Case, gathered: Gathered) -> Iterator[dict[str, Any]]:
    groups: list[Any] = [({"writer": writer}, own) for writer, own in gathered.by_writer.items()]
    for share, own in gathered.continued.items():
        groups.append(({"writer": "continuation", "prefix_share": share}, own))
    for label, responses in groups:
        for response in responses:
            row = {
                "problem": response.example.problem.text,
                "reference": response.example.problem.answer,
                "response": response.text,
                "truncated": response.truncated,
                **(vars(response.grade) if response.grade else {}),
                "prompt_ids": response.example.student_ids,
                "teacher_prompt_ids": response.example.teacher_ids,
                "response_ids": response.ids,
            }
            scores = {n: response.scores[n].tolist() for n in _SAVED_SCORES if n in response.scores}
            yield _place(case) | label | row | scores


@hosts.first_only
def _show(text: str) -> None:
    print(printable(text), flush=True)


@hosts.first_only
def _require_writable(workdir: Path) -> None:
    """This fails now, and not after the rollouts."""
    if not storage.may_create(workdir):
        raise UserError(f"Cannot use {workdir} as a workdir. Give a folder that you can write to.")


def _save(result: DoctorResult, rows: Sequence[Mapping[str, Any]]) -> None:
    content = {
        "verdict": result.verdict,
        "summary": findings.verdict_in_words(result),
        "fix": result.fix,
        "findings": [finding.as_plain_data() for finding in result.findings],
        "measurements": result.measurements,
    }
    with storage.explaining_access(result.path.parent):
        if rows:
            keeping.write(result.path.parent / _RESPONSES, storage.json_lines(rows))
        text = redacted(json.dumps(storage.strict(content), indent=2))
        keeping.write(result.path, text + "\n")
    beside = f", and the responses beside it in {_RESPONSES}" if rows else ""
    _show(f"The evidence is in {result.path}{beside}")


def _open_all(settings: schema.Settings, workdir: Path) -> tuple[list[Case], list[Finding]]:
    """Sets up every task that can be checked now. A stage that cannot gets a finding."""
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
        tasks = TaskSet(dataclasses.replace(settings, mesh=unchecked))
    return [Case(own, stage, settings.mesh.check_memory) for own in tasks]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    def nothing(_: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _REPEATED):
            logger.addFilter(nothing)
            stack.callback(logger.removeFilter, nothing)
        yield

"""The `eval` command: scores one model, with no training and as a rule no teacher."""

import dataclasses
import datetime
import logging
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from opd_jax import hosts, storage
from opd_jax.config import schema, validation
from opd_jax.errors import UserError
from opd_jax.evaluation import evaluator, sources
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation.responses import Models, Responder
from opd_jax.models import importing
from opd_jax.planning import memory
from opd_jax.step import precision
from opd_jax.tasks.grading import GraderPool
from opd_jax.text import masks, vocabulary
from opd_jax.training import compiling, console, pair, preparation
from opd_jax.training import record as records
from opd_jax.training import workdir as workdirs
from opd_jax.training.session import session

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvalResult:
    metrics: dict[str, float]
    # The folder with each source's graded answers.
    path: Path


def evaluate(
    config: ConfigDict | Mapping[str, Any], workdir: str | Path | None = None
) -> EvalResult:
    """Scores `student.model` on `eval.sources`. The same call continues after an interruption.

    Raises `UserError` for mistakes in the config, the data, the model or the workdir.
    """
    settings = validation.resolve(config, needs_teacher=False)
    settings = dataclasses.replace(settings, mask=schema.Mask(stop=settings.mask.stop))
    workdir = workdirs.locate(workdir, settings.origin)
    with ExitStack() as stack:
        stack.enter_context(session(workdir))
        records.require_hosts_settings_agree(settings)
        graders = stack.enter_context(GraderPool(settings.eval.grader, settings.eval.grade_seconds))
        mesh = preparation.make_mesh(settings)
        dtype = precision.compute_dtype(settings.precision, jax.devices()[0])
        if not (benchmarks := sources.load(settings)):
            raise UserError(
                "eval.sources is empty. Name the problems to score, with commas between them: "
                "--config.eval.sources=test.jsonl,hf:HuggingFaceH4/MATH-500"
            )
        memory.require_sampling_fits(settings, jax.devices())
        date = datetime.date.fromisoformat(hosts.from_first(_date, workdir, settings.student.model))
        student, both = _open(settings, benchmarks, date)
        teacher = both.teacher if both else None
        benchmarks = [
            sources.tokenised(b, student.chat, teacher.chat if teacher else None)
            for b in benchmarks
        ]
        stop_ids = both.stop_ids if both else student.stop_ids
        for benchmark in benchmarks:
            longest = max(len(example.student_ids) for example in benchmark.examples)
            preparation.warn_past_context(
                student, longest, benchmark.sampling.max_new_tokens, "eval"
            )

        record: dict[str, Any] = {
            "model_revisions": {m.chat.role: m.source.revision() for m in (student, teacher) if m},
            "seed": settings.seed,
            "precision": str(dtype),
            "stop_ids": stop_ids,
            "merged_stops": bool(both and both.tables.merged_stops_E is not None),
            "match": both and settings.vocabulary.match,
        }
        record["digest"] = evaluator.digest([record, evaluator.describe(benchmarks)])
        records.require_hosts_agree(record)
        record |= {"model": settings.student.model, "date": date.isoformat()}
        stack.enter_context(workdirs.locked(workdir))
        path = workdir / "eval" / hosts.from_first(lambda: _folder(workdir, record).name)

        _log.info("Evaluating %s into %s", settings.student.model, path)
        loaded = [
            member and importing.load(member.source, member.architecture, mesh, dtype, frozen=True)
            for member in (student, teacher)
        ]
        stack.callback(jax.tree.map, lambda array: array.delete(), loaded)
        tokens = vocabulary.token_bytes(student.chat.tokenizer)
        tables = both.tables if both else masks.build_tables(tokens, stop_ids, schema.Mask())
        models = Models(loaded[0], loaded[1], compiling.replicate(tables, mesh))  # type: ignore[arg-type]
        responder = Responder(settings, mesh, dtype, both.aligner if both else None)
        with closing(console.EvalProgress()) as progress:
            run = evaluator.Evaluator(benchmarks, student.chat, responder, graders)
            metrics = run(models, path, record, progress.show)
        if path.name == "0":
            storage.write_whole(
                workdir / "metrics.jsonl", storage.json_lines([{"step": 0, **metrics}])
            )
        return EvalResult(metrics, path)


def _date(workdir: Path, model: str) -> str:
    """For templates that write the date: the day on which this model was first evaluated here."""
    with storage.explaining_access(workdir):
        earlier = [folders.read_record(folder) for folder in workdir.glob("eval/*")]
    dates = [record["date"] for record in earlier if record.get("model") == model]
    return min(dates, default=datetime.date.today().isoformat())


def _open(
    settings: schema.Settings, benchmarks: list[sources.Benchmark], date: datetime.date
) -> tuple[pair.Member, pair.Pair | None]:
    """The student, and the pair if a source has no answers and there is a teacher for its KL."""
    ungraded = ", ".join(benchmark.name for benchmark in benchmarks if not benchmark.is_graded)
    if ungraded and settings.teacher.model:
        _log.info(
            "There is nothing to grade in %s, so its KL from %s is measured. "
            "To do without, leave teacher.model empty.",
            *(ungraded, settings.teacher.model),
        )
        both = pair.open_pair(settings, {}, date)
        return both.student, both
    if ungraded:
        _log.info("There is nothing to grade in %s. For its KL, set teacher.model.", ungraded)
    student = pair.open_member("student", settings.student, None, date)
    if not student.chat.tokenizer.chat_template:
        _log.info("The student has no chat template, so its prompts are plain text.")
    pair.checked_tokens(student)
    return student, None


def _folder(workdir: Path, record: Mapping[str, Any]) -> Path:
    """This evaluation's own folder if it has one. It never takes another's, or a training run's."""
    for folder in workdir.glob("eval/*"):
        if folders.read_record(folder).get("digest") == record["digest"]:
            return folder
    taken = ("config.json", "metrics.jsonl", "eval/0")
    if any(workdirs.has_content(workdir / name) for name in taken):
        return _named_folder(workdir, record)
    return workdir / "eval" / "0"


def _named_folder(workdir: Path, record: Mapping[str, Any]) -> Path:
    model = re.sub(r"[^\w-]+", "_", Path(record["model"]).name)[:60]
    return workdir / "eval" / f"{model}-{record['digest'][:8]}"


@hosts.first_only
def make_way(workdir: Path) -> None:
    """Frees step 0 for a training run that starts where `eval` has run before."""
    first = workdir / "eval" / "0"
    if folders.is_standalone(first):
        # Its metrics are in the folder too.
        (workdir / "metrics.jsonl").unlink(missing_ok=True)
        moved = _named_folder(workdir, folders.read_record(first))
        folders.move(first, moved)
        _log.info("The earlier evaluation in %s has moved to %s", first, moved)

"""The `eval` command scores one model, with no training and as a rule no teacher."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from opd_jax import hosts, keeping, sharding, storage
from opd_jax.config import schema, validation
from opd_jax.data import attempts
from opd_jax.errors import UserError, redacted
from opd_jax.evaluation import evaluator, suite
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation.responses import Responder
from opd_jax.grading import GraderPool
from opd_jax.models import pair
from opd_jax.models.decoder import Decoder
from opd_jax.ops.backends import Backend
from opd_jax.planning import shapes
from opd_jax.sampling.generator import Generator
from opd_jax.setup import devices
from opd_jax.setup.devices import session
from opd_jax.setup.task import warn_past_context
from opd_jax.tracking import console
from opd_jax.tracking.metrics import of_task
from opd_jax.workdir import lock
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir import record as records

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """This is what `evaluate` returns.

    Attributes:
        metrics: The scores, by name.
        path: The folder of graded answers.
    """

    metrics: dict[str, float]
    path: Path


class _Evaluation(NamedTuple):
    """One task's evaluation has passed every check that needs no weights."""

    settings: schema.Settings
    benchmarks: list[suite.Benchmark]
    student: pair.Member
    both: pair.Pair | None
    record: dict[str, Any]
    name: str = ""


def evaluate(
    config: ConfigDict | Mapping[str, Any], workdir: str | Path | None = None
) -> EvalResult:
    """Scores `student.model` on `eval.sources` and in the environment, for each task.

    The same call continues after an interruption. Raises `UserError` for mistakes in the config,
    the data, the model or the workdir.
    """
    settings = validation.resolve(config, needs_teacher=False)
    workdir = workdirs.locate(workdir, settings.origin)
    with ExitStack() as stack:
        stack.enter_context(session(workdir))
        records.require_hosts_settings_agree(settings)
        mesh, backend = devices.open_mesh(settings.mesh, settings.precision)
        date = datetime.date.fromisoformat(hosts.from_first(_date, workdir, settings.student.model))
        tasks, graders = {}, {}
        for name, own in validation.by_task(settings).items():
            with validation.about_task(name):
                graders[name] = stack.enter_context(
                    GraderPool(own.eval.grader, own.eval.grade_seconds)
                )
                if task := _prepare(own, backend.dtype, date):
                    tasks[name] = task._replace(name=name)
        if not tasks:
            raise UserError(
                "eval.sources is empty. Name the problems to score, with commas between them: "
                "--config.eval.sources=test.jsonl,hf:HuggingFaceH4/MATH-500"
            )
        digests = {name: task.record["digest"] for name, task in tasks.items()}
        record = tasks[""].record if "" in tasks else {"digest": evaluator.digest(digests)}
        records.require_hosts_agree(record)
        record = record | {"model": redacted(settings.student.model), "date": date.isoformat()}
        stack.enter_context(lock.held(workdir))
        path = workdir / "eval" / hosts.from_first(lambda: _folder(workdir, record).name)

        _log.info("Evaluating %s into %s", settings.student.model, path)
        member = next(iter(tasks.values())).student
        student = stack.enter_context(devices.frozen(member, mesh, backend.dtype))
        overall = None if "" in tasks else folders.AnswerFolder(path, record | {"sources": {}})
        metrics: dict[str, float] = {}
        for name, task in tasks.items():
            own_record = task.record if name else record
            scored = _score(task, student, mesh, backend, graders[name], path / name, own_record)
            metrics |= of_task(name, scored)
        if overall:
            overall.finish(metrics)
        if path.name == "0":
            keeping.write(workdir / "metrics.jsonl", storage.json_lines([{"step": 0, **metrics}]))
        return EvalResult(metrics, path)


def _prepare(
    settings: schema.Settings, dtype: jnp.dtype, date: datetime.date
) -> _Evaluation | None:
    """Returns None if there is nothing to score."""
    settings = dataclasses.replace(settings, mask=schema.Mask(stop=settings.mask.stop))
    if not (benchmarks := suite.load(settings) + suite.of_environment(settings)):
        return None
    shape = shapes.of_model(settings.student.model)
    rollout = devices.laid_out(settings.rollout, shape, settings.mesh, settings.precision)
    student, both = _open(settings, benchmarks, date)
    attempts.try_grader(settings.eval, student.chat, [(b.problems, b.coverage) for b in benchmarks])
    teacher = both.teacher if both else None
    benchmarks = [
        suite.tokenised(suite.laid_out(b, rollout), student.chat, teacher.chat if teacher else None)
        for b in benchmarks
    ]
    for benchmark in benchmarks:
        lengths = [len(example.student_ids) for example in benchmark.examples]
        longest = max(lengths, default=benchmark.settings.max_prompt_tokens or 0)
        warn_past_context(student, longest, benchmark.sampling.max_new_tokens, "eval")

    record: dict[str, Any] = {
        "model_revisions": {m.chat.role: m.source.revision() for m in (student, teacher) if m},
        "seed": settings.seed,
        "precision": str(dtype),
        "stop_ids": both.stop_ids if both else student.stop_ids,
        "merged_stops": bool(both and both.tables.merged_stops_E is not None),
        "match": both and settings.vocabulary.match,
    }
    described = [record, evaluator.describe(benchmarks)]
    if any(benchmark.games for benchmark in benchmarks):
        # An episode's prompts do not exist yet, so what will render them stands for them.
        described.append(vars(settings.student) | {"model": student.chat.tokenizer.chat_template})
    return _Evaluation(
        settings, benchmarks, student, both, record | {"digest": evaluator.digest(described)}
    )


def _score(
    task: _Evaluation,
    student: Decoder,
    mesh: Mesh,
    backend: Backend,
    graders: GraderPool,
    path: Path,
    record: Mapping[str, Any],
) -> dict[str, float]:
    both, chat = task.both, task.student.chat
    if both:
        tables = sharding.replicate(both.tables, mesh)
    else:
        tables = devices.own_tables(task.student, mesh)
    generator = Generator(student, tables, backend, mesh, (task.settings.seed, 0))
    with (
        devices.frozen(both.teacher, mesh, backend.dtype) if both else nullcontext() as teacher,
        closing(console.EvalProgress()) as progress,
    ):
        tokens = task.settings.train.microbatch_tokens
        respond = Responder(generator, teacher, both.aligner if both else None, tokens)
        run = evaluator.Evaluator(task.benchmarks, chat, graders, task.name)
        return run(respond, path, record, progress.show)[0]


def _date(workdir: Path, model: str) -> str:
    """Returns the day on which this model was first evaluated here, for templates that write it."""
    with storage.explaining_access(workdir):
        earlier = [folders.read_record(folder) for folder in workdir.glob("eval/*")]
    dates = [
        record["date"] for record in earlier if record.get("model") in (model, redacted(model))
    ]
    return min(dates, default=datetime.date.today().isoformat())


def _open(
    settings: schema.Settings, benchmarks: list[suite.Benchmark], date: datetime.date
) -> tuple[pair.Member, pair.Pair | None]:
    """Opens the student, and the pair if a source has no answers and a teacher can give its KL."""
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
    pair.check_tokenizer(student)
    return student, None


def _folder(workdir: Path, record: Mapping[str, Any]) -> Path:
    """Returns this evaluation's own folder. It never takes another's, or a training run's."""
    for folder in workdir.glob("eval/*"):
        if folders.read_record(folder).get("digest") == record["digest"]:
            return folder
    taken = ("config.json", "metrics.jsonl", "eval/0")
    if any(workdirs.has_content(workdir / name) for name in taken):
        return folders.named_folder(workdir, record)
    return workdir / "eval" / "0"

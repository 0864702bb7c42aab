"""Every few steps, a task evaluates its held-out prompts, `eval.sources` and games."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from opd_jax import hosts, keeping, storage
from opd_jax.data import attempts, grader_identity
from opd_jax.diagnostics import gap
from opd_jax.evaluation import evaluator, heldout
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation.responses import Responder, Response
from opd_jax.evaluation.suite import Benchmark
from opd_jax.grading import GraderPool
from opd_jax.sampling.generator import Generator
from opd_jax.setup.task import Task
from opd_jax.sources.base import Learner
from opd_jax.tracking import console
from opd_jax.tracking.logs import Logs
from opd_jax.tracking.metrics import in_task, of_task
from opd_jax.training import teacher_scores
from opd_jax.training.trainer import Trainer
from opd_jax.workdir import migrations
from opd_jax.workdir.checkpoint_folder import read_checksums
from opd_jax.workdir.checkpoints import BestCheckpoint

_log = logging.getLogger(__name__)


class Evaluations:
    def __init__(
        self,
        task: Task,
        workdir: Path,
        logs: Logs,
        graders: GraderPool,
        best: BestCheckpoint | None,
    ) -> None:
        self._task, self._workdir, self._logs, self._graders = task, workdir, logs, graders
        self._best = best if task.settings.checkpoint.best in task.evaluated_metrics() else None
        self._benchmarks = evaluator.Evaluator(
            task.benchmarks, task.pair.student.chat, graders, task.name
        )
        self._for_teacher = teacher_scores.benchmarks(task)
        self._teacher_scores: gap.Scores = {}
        if task.settings.eval.teacher and not self._for_teacher:
            _log.info("eval.teacher is idle: it needs a teacher, and graded eval.sources or games.")
        # Today's comes first, here and in `_gradings`. The others are how it may have been stored.
        self._labels = [*map(grader_identity.label, migrations.graders(task.settings.eval.grader))]
        self._warn_of_another_grader()

    @hosts.first_only
    def _warn_of_another_grader(self) -> None:
        """A resumed run adds its scores to the same curves, whoever graded the earlier ones."""
        names = [f"eval/{b.name}/pass@1" for b in self._task.benchmarks] + [heldout.ACCURACY]
        graded = {in_task(self._task.name, name) for name in names}
        steps = [row["step"] for row in self._logs.history if graded & row.keys()]
        if not steps:
            return
        folder = self._folder(steps[-1])
        rows = list(folders.read_record(folder).get("grading", {}).values())
        if not rows and (path := folders.answers_path(folder, folders.HELD_OUT)).exists():
            rows = storage.read_json_lines(path)
        now = self._labels[0]
        if others := [row["grader"] for row in rows if row.get("grader", now) not in self._labels]:
            _log.warning(
                "Accuracies up to step %d come from the grader %r, and later ones will come from "
                "%r. Do not read a change between the two as learning.",
                *(steps[-1], others[0], now),
            )

    @property
    def has_benchmarks(self) -> bool:
        return bool(self._task.benchmarks)

    def due(self, step: int) -> bool:
        every = self._task.settings.eval.every
        is_regular = every > 0 and (step % every == 0 or step == self._logs.first_step)
        return is_regular or step == self._task.settings.steps

    def is_pending(self, step: int) -> bool:
        """Says whether a run that starts after `step` has yet to evaluate there."""
        logged = self._logs.history[-1] if self._logs.history else {}
        wanted = self._task.logged_metrics()
        has_no_best = self._best and self._best.step is None
        lacks_teacher = any(
            self._last_logged(f"eval/{b.name}/teacher_{'success' if b.games else 'pass@1'}") is None
            for b in self._for_teacher
        )
        return self.due(step) and bool(has_no_best or lacks_teacher or set(wanted) - logged.keys())

    def _last_logged(self, name: str) -> float | None:
        name = in_task(self._task.name, name)
        return next((row[name] for row in reversed(self._logs.history) if name in row), None)

    def _best_criterion(self) -> tuple[str, ...]:
        """Returns the metric, and what changes whenever its values stop being comparable."""
        metric, benchmarks = self._task.settings.checkpoint.best, self._task.benchmarks
        own = metric.replace(f"/{self._task.name}/", "/", 1)
        graded = heldout.ACCURACY, heldout.REWARD
        if own in (*heldout.METRICS, *graded, heldout.LOSS):
            samples = self._task.settings.eval.samples
            return metric, *(f"{samples}{label if own in graded else ''}" for label in self._labels)
        used = [b for b in benchmarks if b.name == own.split("/")[1]] or benchmarks
        sources = evaluator.describe(used)
        return metric, *(evaluator.digest([sources, grading]) for grading in self._gradings(used))

    def _gradings(self, benchmarks: Sequence[Benchmark]) -> list[dict[str, Any]]:
        return [
            evaluator.describe_grading(
                [
                    dataclasses.replace(b, settings=dataclasses.replace(b.settings, grader=grader))
                    for b in benchmarks
                ]
            )
            for grader in migrations.graders(self._task.settings.eval.grader)
        ]

    def __call__(self, step: int, trainer: Trainer) -> dict[str, float]:
        if not self._task.settings.holdout and not self._task.benchmarks:
            return {}
        if not step:
            _log.info("Evaluating the student before training.")
        learner = trainer.learner(self._task)
        student = learner.state.student
        task, settings, respond = self._task, self._task.settings, self._responder(learner)
        held, questions = None, []
        if settings.holdout:
            held = heldout.HeldOut(
                task.data.heldout, task.data.longest, settings.rollout, settings.eval.samples
            )
            questions = held.questions()
        if task.benchmarks:
            # Answers from before an interruption count only if they came from these very weights.
            sums = hosts.interruptible(read_checksums, jax.tree.leaves(student))
            record = {
                "digest": evaluator.digest([sums, evaluator.describe(task.benchmarks)]),
                "step": step,
            }
            with contextlib.closing(console.EvalProgress()) as progress:
                scores, responses = self._benchmarks(
                    respond, self._folder(step), record, progress.show, questions
                )
        else:
            parts = list(respond(questions))
            by_index = {index: own for finished, _ in parts for index, own in finished.items()}
            responses = [by_index[index] for index in range(len(questions))]
            scores = {evaluator.DECODE_STEPS: sum(passes for _, passes in parts)}
        metrics = scores
        if held:
            metrics = (
                self._of_heldout(step, learner, held, held.with_kl(respond, responses)) | scores
            )
        if self._for_teacher:
            metrics = metrics | self._against_teacher(step, learner, scores)
        metrics = of_task(self._task.name, metrics)
        if self._best:
            # A kind of game may not have been played.
            metrics.setdefault(self._task.settings.checkpoint.best, math.nan)
            self._best.offer(step, student, metrics, *self._best_criterion())
        return metrics

    def _folder(self, step: int) -> Path:
        return self._workdir / "eval" / str(step) / self._task.name

    def _against_teacher(self, step: int, learner: Learner, scores: gap.Scores) -> dict[str, float]:
        """Returns the teacher's scores unless the log has them, and later the gap's recovery."""
        if not self._teacher_scores:
            own = teacher_scores.measure(self._task, self._workdir, learner, self._graders, step)
            self._teacher_scores = gap.only([b.name for b in self._for_teacher], own, scores)
        named = gap.of_teacher(self._teacher_scores)
        is_news = any(self._last_logged(name) != value for name, value in named.items())
        recovered = {}
        if step > self._logs.first_step:
            recovered = gap.recovery(scores, self._at_start(scores), self._teacher_scores)
        if recovered:
            shares = (f"{name.split('/')[1]} {share:.0%}" for name, share in recovered.items())
            _log.info("Recovered of the gap to the teacher: %s", ", ".join(shares))
        return (named if is_news else {}) | recovered

    def _at_start(self, scores: gap.Scores) -> gap.Scores:
        """Returns the first scores, but for sources whose settings have changed since."""
        first = hosts.from_first(folders.read_record, self._folder(self._logs.first_step))
        sources, gradings = evaluator.describe(self._for_teacher), self._gradings(self._for_teacher)
        alike = [
            name
            for name in sources
            if first.get("sources", {}).get(name) == sources[name]
            and first.get("grading", {}).get(name) in [own[name] for own in gradings]
        ]
        if changed := sorted(sources.keys() - alike):
            _log.info("No gap recovery for %s, which step 0 did not score so.", ", ".join(changed))
        return gap.only(alike, first.get("metrics", {}), scores)

    def _responder(self, learner: Learner) -> Responder:
        task, spec = self._task, learner.spec
        generator = Generator(
            learner.state.student,
            learner.tables,
            spec.backend,
            task.mesh,
            (learner.seed, 0),
            "student",
        )
        teacher = learner.teacher.model if task.settings.teacher.model else None
        return Responder(
            generator, teacher, task.pair.aligner, task.settings.train.microbatch_tokens
        )

    def _of_heldout(
        self, step: int, learner: Learner, held: heldout.HeldOut, responses: list[Response]
    ) -> dict[str, float]:
        task = self._task
        self._logs.write_heldout(step, responses, task.name)
        metrics, names = heldout.summarise(responses), heldout.metric_names(task.settings)
        if heldout.LOSS in names:
            metrics[heldout.LOSS] = held.loss(learner, task.pair)
        metrics = {name: metrics[name] for name in names}
        submitted = {
            row: attempts.attempt(task.pair.student.chat, r.example.problem, r.ids, r.truncated)
            for row, r in enumerate(responses)
            if attempts.is_covered(r.example.problem, task.graded)
        }
        if submitted:
            grades = attempts.by_row(self._graders, submitted, hosts.Channel("heldout"))
            saved = {row: attempts.saved(g, task.settings.eval.grader) for row, g in grades.items()}
            metrics |= heldout.of_grades(saved, task.settings.eval.samples)
            self._add_grades(step, saved)
        return metrics

    @hosts.first_only
    def _add_grades(self, step: int, grades: Mapping[int, dict[str, Any]]) -> None:
        """Adds them to the held-out responses, so that the report can pair those by problem."""
        path = folders.answers_path(self._folder(step), folders.HELD_OUT)
        rows = storage.read_json_lines(path)
        for row, grade in grades.items():
            rows[row] |= grade | {"grader": self._labels[0]}
        keeping.write(path, storage.json_lines(rows))

"""What a task evaluates every few steps: its held-out prompts, `eval.sources` and games."""

import contextlib
import dataclasses
import logging
import math
from pathlib import Path

import jax

from opd_jax import hosts, keeping, storage
from opd_jax.diagnostics import gap
from opd_jax.evaluation import attempts, evaluator, heldout, shared_grading
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation.responses import Models, Responder
from opd_jax.grading import Attempt, GraderPool
from opd_jax.sampling import sampler
from opd_jax.setup.task import Setup
from opd_jax.tracking import console
from opd_jax.tracking.logs import Logs
from opd_jax.tracking.metrics import in_task, of_task
from opd_jax.training import teacher_scores
from opd_jax.training.trainer import Trainer
from opd_jax.workdir.checkpoint_folder import read_checksums
from opd_jax.workdir.checkpoints import BestCheckpoint

_log = logging.getLogger(__name__)


class Evaluations:
    def __init__(
        self,
        setup: Setup,
        workdir: Path,
        logs: Logs,
        graders: GraderPool,
        best: BestCheckpoint | None,
    ) -> None:
        self._setup, self._workdir, self._logs, self._graders = setup, workdir, logs, graders
        self._best = best if setup.settings.checkpoint.best in setup.evaluated_metrics() else None
        arguments = setup.settings, setup.mesh, setup.dtype, setup.pair.aligner
        self._heldout = None
        if setup.settings.holdout:
            self._heldout = heldout.HeldOutEvaluator(setup.prompts, *arguments)
        self._benchmarks = evaluator.Evaluator(
            setup.benchmarks, setup.pair.student.chat, Responder(*arguments), graders, setup.name
        )
        self._for_teacher = teacher_scores.benchmarks(setup)
        self._teacher_scores: gap.Scores = {}
        if setup.settings.eval.teacher and not self._for_teacher:
            _log.info("eval.teacher is idle: it needs a teacher, and graded eval.sources or games.")
        self._warn_of_another_grader()

    @hosts.first_only
    def _warn_of_another_grader(self) -> None:
        """A resumed run adds its scores to the same curves, whoever graded the earlier ones."""
        names = [f"eval/{b.name}/pass@1" for b in self._setup.benchmarks] + [heldout.ACCURACY]
        graded = {in_task(self._setup.name, name) for name in names}
        steps = [row["step"] for row in self._logs.history if graded & row.keys()]
        if not steps:
            return
        folder = self._folder(steps[-1])
        rows = list(folders.read_record(folder).get("grading", {}).values())
        if not rows and (path := folders.answers_path(folder, "holdout")).exists():
            rows = storage.read_json_lines(path)
        now = attempts.grader_label(self._setup.settings.eval.grader)
        if before := next((row["grader"] for row in rows if row.get("grader", now) != now), None):
            _log.warning(
                "Accuracies up to step %d come from the grader %r, and later ones will come from "
                "%r. Do not read a change between the two as learning.",
                *(steps[-1], before, now),
            )

    @property
    def has_benchmarks(self) -> bool:
        return bool(self._setup.benchmarks)

    def due(self, step: int) -> bool:
        every = self._setup.settings.eval.every
        return step == self._setup.settings.steps or (every > 0 and step % every == 0)

    def is_pending(self, step: int) -> bool:
        """Whether a run that starts after `step` has yet to evaluate there."""
        logged = self._logs.history[-1] if self._logs.history else {}
        wanted = self._setup.logged_metrics()
        has_no_best = self._best and self._best.step is None
        lacks_teacher = any(
            self._last_logged(f"eval/{b.name}/teacher_{'success' if b.games else 'pass@1'}") is None
            for b in self._for_teacher
        )
        return self.due(step) and bool(has_no_best or lacks_teacher or set(wanted) - logged.keys())

    def _last_logged(self, name: str) -> float | None:
        name = in_task(self._setup.name, name)
        return next((row[name] for row in reversed(self._logs.history) if name in row), None)

    def _best_criterion(self) -> tuple[str, str]:
        """The metric, and what changes whenever its values stop being comparable."""
        metric, benchmarks = self._setup.settings.checkpoint.best, self._setup.benchmarks
        own = metric.replace(f"/{self._setup.name}/", "/", 1)
        if own in (*heldout.METRICS, heldout.ACCURACY, heldout.LOSS):
            settings = self._setup.settings.eval
            grader = attempts.grader_label(settings.grader) if own == heldout.ACCURACY else ""
            return metric, f"{settings.samples}{grader}"
        used = [b for b in benchmarks if b.name == own.split("/")[1]] or benchmarks
        return metric, evaluator.digest(
            [evaluator.describe(used), evaluator.describe_grading(used)]
        )

    def __call__(self, step: int, trainer: Trainer) -> dict[str, float]:
        if not self._heldout and not self._setup.benchmarks:
            return {}
        trainer.select(self._setup)
        student, metrics = trainer.state.student, {}
        if self._heldout:
            metrics = self._on_heldout(self._heldout, step, trainer)
        if self._setup.benchmarks:
            # Answers from before an interruption count only if they came from these very weights.
            sums = hosts.interruptible(read_checksums, jax.tree.leaves(student))
            described = [sums, evaluator.describe(self._setup.benchmarks)]
            record = {"digest": evaluator.digest(described), "step": step}
            models = Models(student, trainer.teaching, trainer.tables)
            with contextlib.closing(console.EvalProgress()) as progress:
                scores = self._benchmarks(models, self._folder(step), record, progress.show)
            passes = metrics.get(evaluator.DECODE_STEPS, 0) + scores[evaluator.DECODE_STEPS]
            metrics |= scores | {evaluator.DECODE_STEPS: passes}
            if self._for_teacher:
                metrics |= self._against_teacher(step, trainer, scores)
        metrics = of_task(self._setup.name, metrics)
        if self._best:
            # A kind of game may not have been played.
            metrics.setdefault(self._setup.settings.checkpoint.best, math.nan)
            self._best.offer(step, student, metrics, *self._best_criterion())
        return metrics

    def _folder(self, step: int) -> Path:
        return self._workdir / "eval" / str(step) / self._setup.name

    def _against_teacher(self, step: int, trainer: Trainer, scores: gap.Scores) -> dict[str, float]:
        """The teacher's scores unless the log has them, and after step 0 the gap's recovery."""
        if not self._teacher_scores:
            own = teacher_scores.measure(self._setup, self._workdir, trainer, self._graders, step)
            self._teacher_scores = gap.only([b.name for b in self._for_teacher], own, scores)
        named = gap.of_teacher(self._teacher_scores)
        is_news = any(self._last_logged(name) != value for name, value in named.items())
        recovered = (
            gap.recovery(scores, self._at_start(scores), self._teacher_scores) if step else {}
        )
        if recovered:
            shares = (f"{name.split('/')[1]} {share:.0%}" for name, share in recovered.items())
            _log.info("Recovered of the gap to the teacher: %s", ", ".join(shares))
        return (named if is_news else {}) | recovered

    def _at_start(self, scores: gap.Scores) -> gap.Scores:
        """The student's scores at step 0, but for sources whose settings have changed since."""
        first = hosts.from_first(folders.read_record, self._folder(0))
        benchmarks = self._for_teacher
        now = {
            "sources": evaluator.describe(benchmarks),
            "grading": evaluator.describe_grading(benchmarks),
        }
        alike = [
            name
            for name in now["sources"]
            if all(first.get(part, {}).get(name) == now[part][name] for part in now)
        ]
        if changed := sorted(now["sources"].keys() - alike):
            _log.info("No gap recovery for %s, which step 0 did not score so.", ", ".join(changed))
        return gap.only(alike, first.get("metrics", {}), scores)

    def _on_heldout(
        self, evaluate: heldout.HeldOutEvaluator, step: int, trainer: Trainer
    ) -> dict[str, float]:
        setup, student = self._setup, trainer.state.student
        responses, passes = evaluate(student, trainer.teaching, trainer.tables)
        if any(response.is_broken for response in responses):
            raise sampler.not_finite("student's")
        self._logs.write_heldout(step, responses, setup.name)
        metrics, names = heldout.summarise(responses), heldout.metric_names(setup.settings)
        if heldout.LOSS in names:
            metrics[heldout.LOSS] = evaluate.loss(student, trainer.tables, trainer.compiled.of_data)
        metrics = {name: metrics[name] for name in names} | {evaluator.DECODE_STEPS: passes}
        submitted: dict[tuple[int, ...], Attempt] = {
            (row,): attempts.attempt(setup.pair.student.chat, r.example.problem, r.ids, r.truncated)
            for row, r in enumerate(responses)
            if attempts.is_covered(r.example.problem, setup.graded)
        }
        if submitted:
            grades = shared_grading.by_key(self._graders, submitted, hosts.Channel("heldout"))
            metrics[heldout.ACCURACY] = sum(g.correct for g in grades.values()) / len(grades)
            self._add_grades(step, grades)
        return metrics

    @hosts.first_only
    def _add_grades(self, step: int, grades: shared_grading.Grades) -> None:
        """To the held-out responses, so that the report can pair them by problem."""
        path = folders.answers_path(self._folder(step), "holdout")
        rows = storage.read_json_lines(path)
        grader = attempts.grader_label(self._setup.settings.eval.grader)
        for (row,), grade in grades.items():
            rows[row] |= dataclasses.asdict(grade) | {"grader": grader}
        keeping.write(path, storage.json_lines(rows))

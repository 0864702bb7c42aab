"""All of a run's tasks, set up on one mesh for one student. A plain config has a single one."""

import dataclasses
import logging

import jax

from opd_jax.config import schema, validation
from opd_jax.data.overlap import Reserved
from opd_jax.errors import UserError, suggestion
from opd_jax.evaluation import heldout
from opd_jax.models import importing
from opd_jax.objectives import recipe
from opd_jax.planning import layout, memory
from opd_jax.setup import separation, task
from opd_jax.setup.rotation import Rotation
from opd_jax.setup.task import Setup
from opd_jax.step import roles
from opd_jax.workdir.record import RunRecord

_log = logging.getLogger(__name__)


class TaskSet:
    def __init__(
        self,
        settings: schema.Settings,
        resumed: RunRecord | None = None,
        reserved: Reserved | None = None,
    ) -> None:
        """`reserved` is what a run's other stages evaluate on."""
        reserved = reserved or Reserved()
        asked = validation.by_task(settings)
        self.setups: dict[str, Setup] = {}
        student = None
        for name, own in asked.items():
            with validation.about_task(name):
                self.setups[name] = task.set_up(
                    own, resumed and resumed.of_task(name), name, student, reserved.among
                )
            student = self.setups[name].pair.student
        self.setups = separation.separate(self.setups, resumed, reserved)
        if len(asked) > 1:
            self._share_a_mesh(asked)
        # Those of a single task gain their layout in its set-up.
        self.settings = settings if settings.tasks else self.first.settings
        weights = {name: own["weight"] for name, own in settings.tasks.items()}
        self._rotation = Rotation(weights or {"": 1})
        self._check_best_metric()

    @property
    def first(self) -> Setup:
        return next(iter(self.setups.values()))

    def settle_head(self) -> None:
        """Reads from the student's weights whether its head is tied, as its config may err."""
        student = self.first.pair.student
        stored = importing.as_stored(student.source, student.architecture)
        student = dataclasses.replace(student, architecture=stored)
        for name, setup in self.setups.items():
            pair = dataclasses.replace(setup.pair, student=student)
            self.setups[name] = dataclasses.replace(setup, pair=pair)

    def at(self, step: int) -> tuple[Setup, int]:
        """The task of `step`, and how many steps it has had with this one."""
        name, task_step = self._rotation.at(step)
        return self.setups[name], task_step

    def record(self) -> RunRecord:
        if not self.settings.tasks:
            return self.first.record()
        return RunRecord.of_tasks(self.settings, {n: s.record() for n, s in self.setups.items()})

    def describe(self) -> None:
        for name, setup in self.setups.items():
            if setup.environment:
                subject = f"in {setup.environment.name}"
            else:
                counts = len(setup.prompts.training), len(setup.prompts.heldout)
                subject = "on {} prompts, with {} more held out".format(*counts)
            _log.info(
                "%s%s %s. Mesh %s on %s, in %s.",
                f"{name}: " if name else "",
                _method(setup.settings),
                subject,
                dict(setup.mesh.shape),
                setup.mesh.devices.flat[0].device_kind,
                setup.dtype,
            )
            if setup.mesh.size > 1 or setup.settings.rollout.slots:
                chosen = layout.overrides(setup.settings, setup.job)
                _log.info("Layout: %s", " ".join(f"{k}={v}" for k, v in chosen.items()))

    def _share_a_mesh(self, asked: dict[str, schema.Settings]) -> None:
        places = {
            name: setup.teacher_place
            for name, setup in self.setups.items()
            if roles.holds_teacher(setup.settings)
        }
        jobs = {name: setup.job for name, setup in self.setups.items()}
        if not next(iter(asked.values())).mesh.offload_teachers:
            jobs = layout.with_idle_teachers(jobs, places)
        for name, chosen in layout.choose_together(asked, jobs).items():
            with validation.about_task(name):
                memory.require_fit(chosen, jax.devices(), jobs[name].prompt_tokens)
            self.setups[name] = dataclasses.replace(
                self.setups[name].laid_out(chosen), job=jobs[name]
            )

    def _check_best_metric(self) -> None:
        names = [name for setup in self.setups.values() for name in setup.evaluated_metrics()]
        if (metric := self.settings.checkpoint.best) and metric not in names:
            fix = suggestion(metric, names)
            if not names or (metric in heldout.METRICS and not self.settings.holdout):
                fix = "Set eval.every and data.holdout, or name a metric of eval.sources."
            raise UserError(f"checkpoint.best is {metric}, which this run does not evaluate. {fix}")


def _method(settings: schema.Settings) -> str:
    student, objective = settings.student.model, recipe.from_settings(settings.objective)
    if settings.lora.rank:
        student += f" (LoRA of rank {settings.lora.rank})"
    if not objective.needs_teacher:
        return f"Training {student} with {objective.function.__name__}"
    if settings.teacher.weights != "own":
        return f"Distilling {student} from itself ({settings.teacher.weights})"
    return f"Distilling {settings.teacher.model} into {student}"

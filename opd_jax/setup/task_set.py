"""A run's tasks share one mesh and one student, and take turns or share each step.

A plain config has one task.
"""

import collections
import dataclasses
import heapq
import logging
from collections.abc import Iterator, Mapping
from fractions import Fraction

import jax

from opd_jax.config import methods, schema, validation
from opd_jax.data.overlap import Reserved
from opd_jax.errors import UserError, suggestion
from opd_jax.evaluation import heldout
from opd_jax.models import importing
from opd_jax.objectives import recipe
from opd_jax.planning import layout, memory
from opd_jax.setup import forking, separation
from opd_jax.setup.task import Task, set_up
from opd_jax.sources.mixture import Ingredient, Mixture
from opd_jax.workdir.parents import Parent
from opd_jax.workdir.record import RunRecord

_log = logging.getLogger(__name__)


class TaskSet:
    def __init__(
        self,
        settings: schema.Settings,
        resumed: RunRecord | None = None,
        reserved: Reserved | None = None,
        parent: Parent | None = None,
    ) -> None:
        """`reserved` is what a run's other stages evaluate on. `parent` is a new fork's."""
        reserved = reserved or Reserved()
        if parent:
            reserved = forking.reserved_for(settings, parent, reserved)
        self._first_step = resumed.first_step if resumed else parent.step if parent else 0
        asked = validation.by_task(settings)
        self._tasks: dict[str, Task] = {}
        for name, own in asked.items():
            first = next(iter(self), None)
            with validation.about_task(name):
                forked = (parent.of_task(name) or parent.tasks[0]) if parent else None
                self._tasks[name] = set_up(
                    own, resumed and resumed.of_task(name), name, first, reserved.among, forked
                )
        self._tasks = separation.separate(self._tasks, resumed, reserved)
        if parent:
            drawn = (_drawn_by_task(own, parent.step) for own in (parent.run.settings, settings))
            forking.go_on(self._tasks, parent, *drawn)
        if len(asked) > 1:
            self._share_a_mesh(asked)
        # Those of a single task gain their layout in its set-up.
        self.settings = settings if settings.tasks else self.first.settings
        self._rotation = _rotation(settings)
        self._check_best_metric()

    def __iter__(self) -> Iterator[Task]:
        return iter(self._tasks.values())

    @property
    def first(self) -> Task:
        return next(iter(self))

    def settle_head(self) -> None:
        """Reads from the student's weights whether its head is tied, as its config may err."""
        student = self.first.pair.student
        stored = importing.as_stored(student.source, student.architecture)
        student = dataclasses.replace(student, architecture=stored)
        for name, task in self._tasks.items():
            pair = dataclasses.replace(task.pair, student=student)
            self._tasks[name] = dataclasses.replace(task, pair=pair)

    def at(self, step: int) -> tuple[Task, int]:
        """Returns the task of `step`, and how many steps it has had with this one."""
        name, task_step = self._rotation.at(step)
        return self._tasks[name], task_step

    def mixture(self) -> Mixture | None:
        """Returns how the tasks share each step, if they do."""
        if not self.settings.mix_tasks:
            return None
        weights = {name: self.settings.tasks[name]["weight"] for name in self._tasks}
        prompts = methods.mixed_prompts(self.settings, validation.by_task(self.settings))
        shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        _log.info("Prompts a step: %s.", ", ".join(f"{n} of {name}" for name, n in prompts.items()))
        return Mixture(
            [
                Ingredient(task.method.sources[0], prompts[name], shares[name], task.pair.tables)
                for name, task in self._tasks.items()
            ]
        )

    def record(self) -> RunRecord:
        records = {name: task.record() for name, task in self._tasks.items()}
        whole = RunRecord.of_tasks(self.settings, records) if self.settings.tasks else records[""]
        return dataclasses.replace(whole, first_step=self._first_step)

    def describe(self) -> None:
        for name, task in self._tasks.items():
            _log.info(
                "%s%s %s. Mesh %s on %s, in %s.",
                f"{name}: " if name else "",
                _method(task.settings),
                task.data,
                dict(task.mesh.shape),
                task.mesh.devices.flat[0].device_kind,
                task.backend.dtype,
            )
            if task.mesh.size > 1 or task.settings.rollout.slots:
                chosen = layout.overrides(task.settings, task.job)
                _log.info("Layout: %s", " ".join(f"{k}={v}" for k, v in chosen.items()))

    def _share_a_mesh(self, asked: dict[str, schema.Settings]) -> None:
        places = {
            name: task.pair.teacher.source.place
            for name, task in self._tasks.items()
            if "teacher" in task.frozen_models
        }
        jobs = {name: task.job for name, task in self._tasks.items()}
        shared = next(iter(asked.values()))
        if shared.mix_tasks:  # One token loop may hold any task's prompts.
            longest = max(job.prompt_tokens for job in jobs.values())
            jobs = {n: dataclasses.replace(job, prompt_tokens=longest) for n, job in jobs.items()}
        if not shared.mesh.offload_teachers:
            jobs = layout.with_idle_teachers(jobs, places)
        for name, chosen in layout.choose_together(asked, jobs).items():
            with validation.about_task(name):
                memory.require_fit(chosen, jax.devices(), jobs[name].prompt_tokens)
            self._tasks[name] = dataclasses.replace(
                self._tasks[name].laid_out(chosen), job=jobs[name]
            )

    def _check_best_metric(self) -> None:
        names = [name for task in self._tasks.values() for name in task.evaluated_metrics()]
        if (metric := self.settings.checkpoint.best) and metric not in names:
            fix = suggestion(metric, names)
            if not names or (metric in heldout.METRICS and not self.settings.holdout):
                fix = "Set eval.every and data.holdout, or name a metric of eval.sources."
            raise UserError(f"checkpoint.best is {metric}, which this run does not evaluate. {fix}")


def steps_by_task(settings: schema.Settings, step: int) -> collections.Counter[str]:
    """Counts the steps that each task has had, up to and with `step`."""
    rotation = _rotation(settings)
    return collections.Counter(rotation.at(earlier)[0] for earlier in range(1, step + 1))


def _drawn_by_task(settings: schema.Settings, step: int) -> dict[str, int]:
    """Counts the prompts that each task has drawn, up to and with `step`."""
    tasks, steps = validation.by_task(settings), steps_by_task(settings, step)
    if settings.mix_tasks:
        return {name: step * own for name, own in methods.mixed_prompts(settings, tasks).items()}
    return {name: steps[name] * task.rollout.prompts for name, task in tasks.items()}


def _rotation(settings: schema.Settings) -> "Rotation":
    return Rotation({name: own["weight"] for name, own in settings.tasks.items()} or {"": 1})


def _method(settings: schema.Settings) -> str:
    student, objective = settings.student.model, recipe.from_settings(settings.objective)
    if settings.lora.rank:
        student += f" (LoRA of rank {settings.lora.rank})"
    if not objective.needs_teacher:
        return f"Training {student} with {objective.function.__name__}"
    if settings.teacher.weights != "own":
        return f"Distilling {student} from itself ({settings.teacher.weights})"
    return f"Distilling {settings.teacher.model} into {student}"


class Rotation:
    """Tasks take turns in proportion to their weights, spread evenly and with no randomness.

    Equal weights give round-robin, in the order of the names.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self._gaps = {name: 1 / Fraction(str(weight)) for name, weight in weights.items()}
        self._due = sorted((gap / 2, name, 1) for name, gap in self._gaps.items())
        self._past: list[tuple[str, int]] = []

    def at(self, step: int) -> tuple[str, int]:
        """Returns the task of `step`, and how many steps it has had with this one."""
        while len(self._past) < step:
            time, name, count = self._due[0]
            heapq.heapreplace(self._due, (time + self._gaps[name], name, count + 1))
            self._past.append((name, count))
        return self._past[step - 1]

"""The training loop."""

import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from opd_jax import hosts
from opd_jax.commands import evaluate
from opd_jax.config import schema, validation
from opd_jax.data.overlap import Reserved
from opd_jax.diagnostics import sampler_gap
from opd_jax.errors import UserError
from opd_jax.grading import GraderPool
from opd_jax.setup.session import session
from opd_jax.setup.task import Setup
from opd_jax.setup.task_set import TaskSet
from opd_jax.step import optimizer, work
from opd_jax.tracking import console, metrics, wandb_run
from opd_jax.tracking.logs import Logs
from opd_jax.tracking.profiling import Profiler, utilisation
from opd_jax.training.evaluations import Evaluations
from opd_jax.training.reporter import Reporter
from opd_jax.training.soundness import Soundness, require_usable_temperatures
from opd_jax.training.trainer import Finished, Trainer
from opd_jax.training.watch import Watch
from opd_jax.workdir import exports, lock, record
from opd_jax.workdir import paths as workdirs
from opd_jax.workdir.checkpoints import BestCheckpoint, Checkpoints

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    # The rows of metrics.jsonl, those from before a resume included.
    metrics: list[dict[str, Any]]
    export_path: Path
    # With `checkpoint.best`: the student at its best evaluation.
    best_export_path: Path | None = None
    # With `lora.rank`: the adapters alone, for peft.
    adapter_path: Path | None = None


def train(config: ConfigDict | Mapping[str, Any], workdir: str | Path | None = None) -> TrainResult:
    """Trains, or resumes the run that `workdir` holds, and exports the student.

    Raises `UserError` for mistakes in the config, the data, the models or the workdir, `Alarmed`
    for `alarms.stop`, and `Stopped` after a SIGTERM. On a cluster, every host makes the same call.
    """
    settings = validation.resolve(config)
    workdir = workdirs.locate(workdir, settings.origin)
    if settings.stages:
        from opd_jax.training.stages import running  # It calls `run` for each stage.

        if settings.log.wandb_project:  # The first stage to need it may be hours away.
            with session(workdir):
                wandb_run.require_ready(settings.log)
        return running.train(settings, workdir)
    return run(settings, workdir)


def run(settings: schema.Settings, workdir: Path, reserved: Reserved | None = None) -> TrainResult:
    """Trains a run without stages, or one stage. `reserved` is what the others evaluate on."""
    with ExitStack() as stack:
        stack.enter_context(session(workdir))
        record.require_hosts_settings_agree(settings)
        wandb_run.require_ready(settings.log)
        if saved := record.read(workdir):
            record.require_same_settings(workdir, saved.settings, settings)
        for own in validation.by_task(settings).values():
            require_usable_temperatures(own)
        graders = {
            name: stack.enter_context(GraderPool(task.eval.grader, task.eval.grade_seconds))
            for name, task in validation.by_task(settings).items()
        }
        tasks = TaskSet(settings, saved, reserved)
        tasks.describe()

        this_run = tasks.record()
        record.require_hosts_agree({k: v for k, v in vars(this_run).items() if k != "settings"})
        stack.enter_context(lock.held(workdir))
        if saved := record.read(workdir):  # Again: another run may have started meanwhile.
            record.require_same_run(workdir, saved, this_run)
        this_run = wandb_run.with_run_id(this_run, saved)
        checkpoints = Checkpoints(workdir, settings.checkpoint)
        done, state = checkpoints.latest_step, None
        _require_nothing_lost(workdir, done, settings.steps)
        tasks.settle_head()
        setup, *other_tasks = tasks.setups.values()
        if done:
            student = setup.pair.student.architecture
            shapes = optimizer.abstract_state(student, setup.mesh, setup.settings)
            done, state = checkpoints.restore_latest(shapes.without_base())
            checkpoints.set_aside_after(done)
            _log.info("Resuming %s after step %d.", workdir, done)
        elif saved:
            _log.warning("The run in %s has no checkpoint, so it starts again.", workdir)
        watch = Watch(workdir, tasks.settings, done)
        if alarmed := watch.stop_after(done):
            raise alarmed
        trainer = stack.enter_context(closing(Trainer(setup, state, other_tasks, graders)))
        # The last checkpoint must be written before the trainer frees its arrays.
        stack.callback(checkpoints.close)

        evaluate.make_way(workdir)
        record.write(workdir, this_run)
        exports.keep_student_files(setup.pair.student, workdir)
        logs = stack.enter_context(closing(Logs(workdir, setup, done, this_run)))
        best = None
        if settings.checkpoint.best:
            best = stack.enter_context(closing(BestCheckpoint(workdir, done)))
        with (
            closing(console.Progress(done, settings.steps)) as progress,
            closing(Reporter(setup, logs, progress, graders[setup.name], watch)) as reporter,
            closing(Profiler(settings, workdir, done + 1)) as profiler,
        ):
            evaluations = [
                Evaluations(task, workdir, logs, graders[name], best)
                for name, task in tasks.setups.items()
            ]
            _run_steps(tasks, trainer, checkpoints, evaluations, reporter, graders, profiler, watch)
        for name, task in tasks.setups.items():
            console.show_before_and_after(logs, task.settings, name)
        folder = exports.write_student(
            trainer.state.student,
            setup.pair.student,
            this_run,
            workdir / "export",
            step=settings.steps,
        )
        trainer.close()  # Makes room for the best weights.
        best_folder = exports.write_best(best, setup.pair.student, this_run, workdir, setup.mesh)
        adapter = workdir / exports.ADAPTER if settings.lora.rank else None
        return TrainResult(logs.history, folder, best_folder, adapter_path=adapter)


def _require_nothing_lost(workdir: Path, checkpoint_step: int, steps: int) -> None:
    if checkpoint_step > steps:
        raise UserError(
            f"The run in {workdir} has reached step {checkpoint_step}, past steps = {steps}. "
            f"Raise steps to continue it. {workdirs.ELSEWHERE}"
        )
    if not checkpoint_step and hosts.from_first(workdirs.has_content, workdir / "export"):
        raise UserError(
            f"{workdir} holds a trained model but no checkpoint to continue from. "
            f"Put its checkpoints folder back. {workdirs.ELSEWHERE}"
        )


def _run_steps(
    tasks: TaskSet,
    trainer: Trainer,
    checkpoints: Checkpoints,
    evaluations: Sequence[Evaluations],
    reporter: Reporter,
    graders: Mapping[str, GraderPool],
    profiler: Profiler,
    watch: Watch,
) -> None:
    settings, done = tasks.settings, checkpoints.latest_step
    first = done + 1

    soundness = Soundness(trainer.state, settings.steps)

    def require_no(fault: str, step: int) -> None:
        if fault:
            reporter.report(step, {"train/failed": 1})
            reporter.wait()
            checkpoints.wait()
            hosts.barrier()
            last = checkpoints.latest_step
            kept = f" The last checkpoint is of step {last}." if last else ""
            raise UserError(f"Step {step} was not kept. {fault}{kept}")

    def save() -> None:
        if done > checkpoints.latest_step:
            require_no(soundness.of_weights(trainer.state.student), done)
            # A checkpoint is never ahead of the logs, or a resumed run would have a gap in them.
            reporter.wait()
            checkpoints.save(done, trainer.state.without_base())

    def save_and_wait() -> int:
        save()
        checkpoints.wait()
        return done

    def evaluate(due: Sequence[Evaluations]) -> None:
        if due:
            require_no(soundness.of_weights(trainer.state.student), done)
        for evaluation in due:
            reporter.wait()  # So that what the two print stays in order.
            if scalars := evaluation(done, trainer):
                reporter.report(done, scalars)
                reporter.wait()

    with hosts.saving_on_sigterm(save_and_wait, settings.checkpoint.grace_seconds):
        evaluate([evaluation for evaluation in evaluations if evaluation.is_pending(done)])

        for step in range(first, settings.steps + 1):
            hosts.stop_if_asked()
            task, task_step = tasks.at(step)
            with profiler.step(step):
                started = time.perf_counter()
                trainer.select(task, other_steps=step - task_step)
                finished = trainer.run_step(step)
                scalars = _scalars(task, finished, time.perf_counter() - started)
            # Before the step counts as done, so that no checkpoint has what it learnt.
            require_no(soundness.of_step(step, task, finished), step)
            done = step

            scalars["train/learning_rate"] = trainer.rate(step)
            scalars |= task.data_metrics(task_step)
            if step == first:
                scalars["perf/compile_seconds"] = trainer.compile_seconds
            reporter.report_task(step, scalars, finished, task, task_step, graders[task.name])
            if settings.alarms.stop:
                reporter.wait()  # Or the step at which it stops would depend on timing.
                if alarmed := watch.stop_after(step):
                    save_and_wait()
                    hosts.barrier()  # The first host to raise ends the others' work.
                    raise alarmed

            due = [evaluation for evaluation in evaluations if evaluation.due(step)]
            # Benchmarks can take hours. After a checkpoint, they resume where they stopped.
            before_benchmarks = any(evaluation.has_benchmarks for evaluation in due)
            if step == settings.steps or checkpoints.due(step) or before_benchmarks:
                save()
            evaluate(due)
        # An export is never ahead of the checkpoints, or a restart would refuse the workdir.
        checkpoints.wait()


def _scalars(task: Setup, finished: Finished, seconds: float) -> dict[str, float]:
    scalars = metrics.step_scalars(finished.outputs, seconds)
    scalars |= work.scalars(finished.outputs, (e.student_ids for e in finished.examples))
    scalars["train/skipped_updates"] = finished.skipped_updates
    if finished.played:
        scalars |= metrics.of_episodes(finished.played, seconds)
    if finished.rewards_PG is not None:
        scalars |= metrics.of_rewards(finished.rewards_PG)
    writer: Any = finished.written.writer if finished.written else "student"
    if writer != "student":
        del scalars[sampler_gap.METRIC]
    if task.settings.responses.student_share:
        scalars["rollout/by_student"] = float(writer == "student")
    if finished.examples:
        prompts_P = np.array([len(example.student_ids) for example in finished.examples])
        lengths = prompts_P, np.asarray(finished.outputs.rollout.lengths_PG)
        kind = task.mesh.devices.flat[0].device_kind
        # Of a mixture, only this step's writer has worked.
        settings = dataclasses.replace(task.settings, responses=schema.Responses(writer))
        scalars |= utilisation(settings, task.job, kind, *lengths, seconds)
    return scalars

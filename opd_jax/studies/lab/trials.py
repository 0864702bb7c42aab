"""Runs one arm: chooses its learning rate, trains its seeds, and measures each of them."""

import json
import math
import statistics
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import opd_jax
from opd_jax import storage
from opd_jax.commands import evaluate
from opd_jax.config import validation
from opd_jax.errors import BrokenRun
from opd_jax.grading import Attempt, GraderPool
from opd_jax.setup.task_set import TaskSet
from opd_jax.studies.lab import arms, budgets, journeys, site
from opd_jax.tracking import console
from opd_jax.training.stages import commands
from opd_jax.training.trainer import Trainer

# What a model is told also holds when it is scored. How it was trained does not.
_PROMPTING = (
    "student.system_prompt",
    "teacher.system_prompt",
    "teacher.template",
    "data.privileged_key",
)


def run(lab: site.Site, name: str) -> None:
    """Writes the arm's result. Whatever has finished before is not run again."""
    _once(lab.result(name), lambda: _whole_arm(lab, name))


def _whole_arm(lab: site.Site, name: str) -> dict[str, Any]:
    rates = lab.protocol.rates if arms.ARMS[name].trains else ()
    tried = {rate: _trial(lab, name, site.TUNING_SEED, rate) for rate in rates}
    best = max(rates, key=lambda rate: (tried[rate]["accuracy"], -rate), default=0)
    return {
        "rate": best,
        "validation": [{"rate": rate} | scores for rate, scores in tried.items()],
        "seeds": [_trial(lab, name, seed, best) for seed in range(1, lab.protocol.seeds + 1)],
    }


def _trial(lab: site.Site, name: str, seed: int, rate: float) -> dict[str, Any]:
    arm, folder = arms.ARMS[name], lab.run(name, seed, rate)

    def measure() -> dict[str, Any]:
        if not arm.trains:
            return _scores(lab, arm, lab.model(arm.student), seed, folder / "scores")
        config = arms.config(lab, name, seed, rate)
        has_curve = arm.cap == site.LONG_CAP and seed != site.TUNING_SEED
        scores: dict[str, Any]
        try:
            result = opd_jax.train(_evaluating(lab, config, seed) if has_curve else config, folder)
        except BrokenRun as error:
            # A collapse is a result. It leaves no student, so it solves nothing.
            scores = {"accuracy": 0.0, "kl": math.nan, "broke": str(error)}
        else:
            scores = _scores(lab, arm, result.export_path, seed, folder / "scores")
            if has_curve:
                scores = {**scores, "curve": budgets.curve(result.metrics, "eval/land/pass@1")}
        if seed == site.TUNING_SEED:
            return scores
        gradients = first_gradients(config, folder, lab.protocol.gradient_batches)
        return scores | spread(gradients)

    return _once(folder / "result.json", measure)


def _evaluating(lab: site.Site, config: ConfigDict, seed: int) -> ConfigDict:
    config = config.copy_and_resolve_references()
    config.data.holdout = 0
    config.eval.every = max(1, config.steps // budgets.EVALUATIONS)
    config.eval.sources = str(lab.problems("land", seed))
    config.eval.batch_size, config.eval.top_p = 64, 0.9
    return config


def _once(path: Path, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        storage.write_whole(path, json.dumps(storage.strict(make()), indent=2))
    return json.loads(path.read_text())


def _scores(
    lab: site.Site, arm: arms.Arm, model: Path, seed: int, folder: Path
) -> dict[str, float]:
    """Returns means over the arm's maps.

    Every arm is sampled alike, at temperature 1 and top-p 0.9.
    """
    prompting = {key: arm.changes[key] for key in _PROMPTING if key in arm.changes}
    by_map = []
    for map_name, teacher in arm.teachers.items():
        settings = {
            "seed": seed,
            "student.model": str(model),
            "teacher.model": str(lab.model(teacher)),
            "eval.sources": str(lab.problems(map_name, seed)),
            "eval.batch_size": 64,
            "rollout.max_new_tokens": arm.cap,
            # The KL is taken only for a source that is not graded.
            "eval.grade": False,
        }
        result = evaluate.evaluate(site.config(settings, prompting), folder / map_name)
        rows = storage.read_json_lines(result.path / f"{map_name}.jsonl")
        attempts = (Attempt(r["problem"], r["response"], r["answer"], r["truncated"]) for r in rows)
        by_map.append(
            {
                "accuracy": statistics.fmean(map(journeys.is_right, attempts)),
                "kl": result.metrics[f"eval/{map_name}/kl"],
            }
        )
    return {name: statistics.fmean(scored[name] for scored in by_map) for name in by_map[0]}


def first_gradients(config: ConfigDict, workdir: Path, batches: int) -> np.ndarray:
    """Returns [batches, parameters], all at the weights that the run's last stage began with.

    It is the run's own step, at a learning rate of 0. Each gradient is read back from the change
    in Adam's mean, with the clipping undone. With several tasks, it is the first's.
    """
    config = commands.stage_config(config, workdir=workdir).copy_and_resolve_references()
    config.optimizer.learning_rate = 0.0
    with console.messages():  # Its warnings belong in the arm's log.
        task = TaskSet(validation.resolve(config)).first
    beta, limit = task.settings.optimizer.beta1, task.settings.optimizer.clip_norm
    gradients, before = [], np.zeros(1)
    with (
        GraderPool(task.settings.eval.grader, task.settings.eval.grade_seconds) as graders,
        closing(Trainer([task], None, {task.name: graders})) as trainer,
    ):
        for step in range(1, batches + 1):
            norm = float(trainer.step(step, task, step).outputs.updates.grad_norm.item())
            leaves = jax.tree.leaves(jax.device_get(trainer.state.adam.mu))
            mean = np.concatenate([leaf.ravel() for leaf in leaves], dtype=np.float64)
            gradients.append((mean - beta * before) / (1 - beta) * max(1, norm / limit))
            before = mean
    return np.stack(gradients)


def spread(gradients: np.ndarray) -> dict[str, float]:
    """Returns unbiased estimates of the covariance's trace, and of the squared norm of the mean."""
    variance = float(gradients.var(axis=0, ddof=1).sum())
    signal = float(np.square(gradients.mean(axis=0)).sum()) - variance / len(gradients)
    return {"gradient_variance": variance, "gradient_signal": signal}

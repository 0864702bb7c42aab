"""Writes the study's numbers, as JSON and as tables."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opd_jax.studies.toy.settings import TASKS, Settings
from opd_jax.studies.toy.study import BOUND_EXPONENTS, Results, log_log_slope

Summary = dict[str, Any]


def summarise(results: Results, settings: Settings) -> Summary:
    """Every array's first axis is the seed."""
    tenth = math.ceil(settings.iterations / 10)
    students = [
        {
            "gamma": gamma,
            # Medians, since single iterations spike by orders of magnitude.
            "early_variance": np.median(results.variances_SGI[:, index, :tenth], axis=1),
            "late_variance": np.median(results.variances_SGI[:, index, -tenth:], axis=1),
            "kl": results.students_SGK.kl[:, index],
            "distance": results.students_SGK.distance[:, index],
            "variance": results.variances_SGI[:, index],
        }
        for index, gamma in enumerate(settings.gammas)
    ]
    growth = []
    for index, (gamma, exponent) in enumerate(BOUND_EXPONENTS.items()):
        variances_SH = results.untrained_SHK.variances[..., index].mean(axis=2)
        slopes_S = np.array([log_log_slope(settings.horizons, row) for row in variances_SH])
        growth.append(
            {"gamma": gamma, "bound": exponent, "slope": slopes_S, "variance": variances_SH}
        )
    return {
        "settings": dataclasses.asdict(settings),
        "tasks": TASKS,
        "teacher_distance": results.teachers_SK.distance,
        "students": students,
        "growth": growth,
        "kl_by_horizon": results.untrained_SHK.kl.mean(axis=2),
    }


def as_json(summary: Summary) -> str:
    """A run that diverged leaves nulls: JSON has no NaN or infinity."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return np.where(np.isfinite(value), value.astype(object), np.array(None)).tolist()
        return value

    return json.dumps(jax.tree.map(plain, summary), allow_nan=False) + "\n"


def _spread(values_S: np.ndarray) -> str:
    return f"{np.median(values_S):.3g} [{values_S.min():.3g}, {values_S.max():.3g}]"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_tables(summary: Summary) -> str:
    students = [["gamma", "variance, first tenth", "variance, last tenth", "KL a step", "distance"]]
    for student in summary["students"]:
        variances = student["early_variance"], student["late_variance"]
        outcomes = student["kl"].mean(axis=1), student["distance"].mean(axis=1)
        students.append([f"{student['gamma']:g}", *map(_spread, variances + outcomes)])
    students.append(["teachers", "", "", "", _spread(summary["teacher_distance"].mean(axis=1))])

    growth = [["gamma", "slope of log variance in log T", "the paper's worst case"]]
    for fit in summary["growth"]:
        growth.append([f"{fit['gamma']:g}", _spread(fit["slope"]), f"O(T^{fit['bound']})"])
    legend = "Median [least, most] over seeds. Distance: from the target, after the last move."
    return "\n\n".join((_aligned(students), _aligned(growth), legend))

"""Arms whose steps differ in cost are compared at equal trained tokens, and at equal passes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

# By the lab's name for each cost, the metric that a step logs it under.
COSTS = {"tokens": "train/tokens", "passes": "perf/decode_steps"}
EVALUATIONS = 8

# At each evaluation, the accuracy and the costs so far.
Curve = Sequence[Mapping[str, float]]


def curve(metrics: Iterable[Mapping[str, Any]], accuracy: str) -> Curve:
    spent, points = dict.fromkeys(COSTS, 0.0), []
    for row in metrics:
        spent = {cost: spent[cost] + row.get(name, 0) for cost, name in COSTS.items()}
        if accuracy in row:
            points.append(spent | {"accuracy": row[accuracy]})
    return points


def common(curves: Iterable[Curve], cost: str) -> float:
    """Returns the largest budget that every run has spent."""
    return min(own[-1][cost] for own in curves)


def accuracy_at(own: Curve, cost: str, budget: float) -> float:
    return float(np.interp(budget, [p[cost] for p in own], [p["accuracy"] for p in own]))

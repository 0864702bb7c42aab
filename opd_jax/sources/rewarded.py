"""The student samples, and the grader's verdicts become each response's advantage in its group."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from opd_jax.data.examples import Example
from opd_jax.objectives import weighting
from opd_jax.sources.base import Collected, Models
from opd_jax.sources.on_policy import OnPolicy


class Rewarded(OnPolicy):
    def collect(self, models: Models, drawn: Sequence[Example]) -> Collected:
        return graded(super().collect(models, drawn), models, self.sampling.group_size)


def graded(collected: Collected, models: Models, group_size: int) -> Collected:
    """Adds the advantages to a batch of whole groups, whose rows may be in any order."""
    rows = collected.batch.rows
    grades, by_group = (
        models.grade(collected.examples, rows),
        np.argsort(rows.prompt_R, kind="stable"),
    )
    rewards = [grades[row].correct if row in grades else np.nan for row in by_group]
    advantages_R, metrics = compare(rewards, group_size)
    batch = collected.batch._replace(
        rows=rows.with_extras(advantage=advantages_R[np.argsort(by_group)])
    )
    return dataclasses.replace(collected, batch=batch, metrics=metrics, grades=grades)


def compare(rewards: Sequence[float], group_size: int) -> tuple[np.ndarray, dict[str, float]]:
    """Returns each reward's advantage in its group, and the metrics. NaN stands for no reward."""
    rewards_PG = np.array(rewards, float).reshape(-1, group_size)
    known = rewards_PG[~np.isnan(rewards_PG)]
    return weighting.advantages(rewards_PG).ravel(), {
        "rollout/reward": float(known.mean()) if known.size else math.nan,
        "rollout/tied_groups": float(weighting.is_tied(rewards_PG).mean()),
    }

"""Two distributions of lengths stand for a student before and after it learns to reason at length.

A response passes three stages, each of geometric length, or loops until the cap.
"""

import dataclasses

import numpy as np

CAP = 16_384


@dataclasses.dataclass(frozen=True)
class Lengths:
    # In tokens under a cap of `CAP`. They shrink with a lower one.
    stage_means: tuple[int, int, int]
    loop_share: float


WORKLOADS = {
    # A mean of 1,000 and a median of 540.
    "early": Lengths((420, 110, 110), 0.023),
    # A mean of 5,900 and a median of 4,500, with 6.5% at the cap.
    "late": Lengths((4500, 600, 600), 0.031),
}


def draw(workload: str, cap: int, shape: tuple[int, ...]) -> np.ndarray:
    own, random = WORKLOADS[workload], np.random.default_rng(0)
    stages = [random.geometric(min(CAP / (mean * cap), 1), shape) for mean in own.stage_means]
    return np.where(random.random(shape) < own.loop_share, cap, np.minimum(sum(stages), cap))

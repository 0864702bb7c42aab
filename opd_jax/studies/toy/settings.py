"""These are the study's numbers. docs/toy-study.md gives the reasons for the inferred ones."""

import dataclasses

TASKS = ("left", "right")
STARTS = (2.0, -2.0)
TARGETS = (-3.0, 3.0)


@dataclasses.dataclass(frozen=True)
class Settings:
    # From the paper.
    gammas: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    seeds: tuple[int, ...] = (42, 43, 2026)
    batch: int = 64
    microbatch: int = 8

    # Inferred.
    width: int = 60  # 4,022 parameters; the paper has "about 4,000".
    horizon: int = 20
    iterations: int = 2000
    teacher_iterations: int = 2000
    learning_rate: float = 1e-3
    initial_sigma: float = 0.5
    sigma_floor: float = 0.1

    # Ours.
    horizons: tuple[int, ...] = (5, 10, 20, 40, 80, 160)
    measured_walks: int = 2048

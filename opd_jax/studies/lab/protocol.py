"""These are the experiment's budgets, which are the same for every arm."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Protocol:
    towns: int = 48
    # Of 32 solutions each: for a model that starts from random weights, and from another model.
    pretraining_steps: int = 1500
    tuning_steps: int = 400
    # Of 16 responses each.
    steps: int = 80
    # Tried with a seed of their own, on validation problems.
    rates: tuple[float, ...] = (3e-4, 1e-3, 3e-3, 1e-2)
    seeds: int = 5
    # For each seed and map. Every seed has its own.
    problems: int = 256
    gradient_batches: int = 16


FULL = Protocol()
QUICK = Protocol(
    towns=12,
    pretraining_steps=700,
    steps=30,
    rates=(1e-3, 3e-3),
    seeds=3,
    problems=128,
    gradient_batches=8,
)
QUICK_ARMS = ("sampled", "topk", "topk_raw", "reverse_kl")

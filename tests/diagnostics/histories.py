"""Made-up metrics of healthy runs. `python -m tests.diagnostics.histories` counts their alarms."""

import collections
import math
import sys

import numpy as np

import opd_jax
from opd_jax.config import overrides, validation
from opd_jax.diagnostics import alarms

SELF = {"teacher.model": "", "teacher.weights": "initial"}
PRIVILEGED = SELF | {"teacher.template": "{problem} {privileged}", "data.privileged_key": "answer"}
GRPO = {"teacher.model": "", "objective.name": "grpo"}

STEADY = {
    "train/loss": 0.2,
    "train/grad_norm": 1.0,
    "train/tokens": 1000,
    "rollout/entropy": 0.8,
    "rollout/length": 500,
    "rollout/truncated": 0.05,
    "rollout/accuracy": 0.5,
    "signal/teacher_entropy": 0.7,
    "signal/log_ratio": 0.3,
    "signal/repetition": 0.35,
    "signal/overlap": 0.7,
    "signal/student_mass_on_support": 0.95,
    "signal/teacher_mass_on_support": 0.98,
    "signal/hedging": 8.0,
}
# Each has its settings, and what goes from one level to another.
HEALTHY = {
    "nothing changes": ({}, {}),
    "a base student settles": (
        {},
        {
            "rollout/entropy": (3.5, 0.3),
            "signal/teacher_entropy": (2.0, 0.3),
            "train/grad_norm": (13, 1.5),
            "rollout/length": (24, 18),
            "rollout/truncated": (1, 0.5),
            "signal/repetition": (0.2, 0.1),
            "signal/overlap": (0.5, 0.8),
            "signal/student_mass_on_support": (0.6, 0.95),
        },
    ),
    "a reasoning teacher": (
        {},
        {
            "rollout/length": (600, 12000),
            "rollout/truncated": (0, 0.7),
            "signal/repetition": (0.4, 0.68),
            "signal/log_ratio": (0.6, 0.15),
            "signal/hedging": (0.5, 12),
        },
    ),
    "a brief teacher": (
        SELF | {"teacher.system_prompt": "Be brief."},
        {"signal/hedging": (12, 0.3), "rollout/length": (3000, 900)},
    ),
    "rewards": (
        GRPO,
        {
            "rollout/entropy": (1.0, 0.15),
            "rollout/reward": (0.2, 0.7),
            "rollout/length": (300, 900),
            "rollout/truncated": (0, 0.6),
            "rollout/tied_groups": (0.3, 0.8),
        },
    ),
}
_COUNTED = ("rollout/truncated", "rollout/accuracy", "rollout/reward", "rollout/tied_groups")
_SHARES = ("signal/repetition", "signal/overlap", "signal/student_mass_on_support")


def settings(changes=None):
    pair = {"student.model": "student", "teacher.model": "teacher"}
    config = opd_jax.default_config()
    config.update_from_flattened_dict(pair)
    for key, value in (changes or {}).items():
        overrides.apply(config, key, value)
    return validation.resolve(config)


def raised(rows, run, task=""):
    found = []
    for end in range(1, len(rows) + 1):
        found += alarms.at_last_step(rows[:end], run, task, [alarm.kind for alarm in found])
    return found


def noisy(kind, seed, steps=400, prompts=4):
    """As noisy as 8 short responses a step: a third either way, and partly lasting."""
    random, (changes, moves) = np.random.default_rng(seed), HEALTHY[kind]
    pace, noise, rows = random.uniform(3, 80), collections.defaultdict(float), []
    for step in range(1, steps + 1):
        left = math.exp((1 - step) / pace)
        row = STEADY | {name: last + (first - last) * left for name, (first, last) in moves.items()}
        for name, level in row.items():
            noise[name] = 0.3 * noise[name] + random.normal()
            if name in _COUNTED:
                row[name] = random.binomial(prompts, level) / prompts
            elif name in _SHARES:
                row[name] = 1 / (1 + (1 / level - 1) * math.exp(0.3 * noise[name]))
            elif name == "train/grad_norm":
                row[name] = level * math.exp(0.5 * random.standard_t(5))
            elif name != "signal/teacher_mass_on_support":
                row[name] = level * math.exp(0.3 * noise[name])
        row["train/grad_norm"] *= row.get("rollout/tied_groups") != 1
        rows.append({name: x if random.random() > 0.01 else None for name, x in row.items()})
        rows[-1] |= {"step": step, "train/grad_norm": row["train/grad_norm"]}
    return rows, settings(changes | {"rollout.prompts": prompts, "rollout.group_size": 2})


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 100
    for kind in HEALTHY:
        found = [raised(*noisy(kind, seed)) for seed in range(runs)]
        kinds = collections.Counter(alarm.kind for run in found for alarm in run)
        print(f"{kind}: {sum(map(bool, found))} of {runs} runs", dict(kinds), flush=True)

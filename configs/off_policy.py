"""Distillation on the teacher's responses, with the student's own at every second step (GKD).

configs/off_policy.py        a 1.5B student and a 7B teacher
configs/off_policy.py:cpu    SmolLM2, for a laptop

For responses from a file, see configs/cold_start.py and docs/methods.md.
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)


def get_config(preset: str = "") -> ConfigDict:
    config = opd_jax.load_config(f"configs/lora.py:{preset}")
    config.lora.rank = 0
    config.optimizer.learning_rate = 2e-5 if preset == "cpu" else 2e-6
    config.responses.writer = "teacher"
    config.responses.student_share = 0.5
    config.objective.name = "jsd"
    return config

"""The teacher is trained on the task with GRPO, and the student is distilled from the result.

configs/adapted_teacher.py        a 1.5B student and a 7B teacher, on the data of configs/math.py
configs/adapted_teacher.py:cpu    SmolLM2 on sums, for a laptop
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)


def get_config(preset: str = "") -> ConfigDict:
    config = opd_jax.load_config(f"configs/stages.py:{preset}")
    # The distillation starts from the shared student, as it is.
    del config.stages.write, config.stages.sft, config.stages.distil.student
    return config

"""The teacher writes data, the student is fine-tuned on it, and distillation follows.

configs/cold_start.py        a 1.5B student and a 7B teacher, on the data of configs/math.py
configs/cold_start.py:cpu    SmolLM2 on sums, for a laptop
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)


def get_config(preset: str = "") -> ConfigDict:
    config = opd_jax.load_config(f"configs/stages.py:{preset}")
    # Both take the shared teacher, as it is.
    del config.stages.adapt, config.stages.write.teacher, config.stages.distil.teacher
    return config

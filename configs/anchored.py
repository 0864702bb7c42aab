"""Self-distillation from the answer, with an AD-OPSD-style anchored target (arXiv 2607.10805).

configs/anchored.py        Qwen2.5-1.5B-Instruct
configs/anchored.py:cpu    SmolLM2, for a laptop

The target is our interpretation of the paper's. See docs/methods.md.
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)


def get_config(preset: str = "") -> ConfigDict:
    config = opd_jax.load_config(f"configs/lora.py:{preset}")
    config.teacher.model = ""
    config.teacher.weights = "initial"
    config.teacher.template = "{problem}\n\nThe right answer is {privileged}. Work it out yourself."
    config.data.privileged_key = "answer" if preset == "cpu" else "reward_model.ground_truth"
    config.objective.name = "forward_kl"
    config.objective.anchor_share = 0.2
    return config

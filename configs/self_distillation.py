"""Self-distillation (OPSD, arXiv 2605.11182): a model learns to follow a rule without being told.

configs/self_distillation.py        Qwen2.5-1.5B-Instruct learns to be brief
configs/self_distillation.py:cpu    SmolLM2-360M-Instruct learns to answer in French, on a laptop

The teacher is the student as it began. Add `live` or `ema` for the others: :cpu,ema
See docs/methods.md.
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)
ABLATIONS = ("live", "ema")


def get_config(preset: str = "") -> ConfigDict:
    parts = preset.split(",")
    config = opd_jax.load_config("configs/lora.py:" + "cpu" * ("cpu" in parts))
    config.teacher.model = ""
    if {*ABLATIONS} <= {*parts}:
        raise opd_jax.UserError("The presets live and ema exclude each other. Name one.")
    config.teacher.weights = next((name for name in ABLATIONS if name in parts), "initial")
    config.teacher.system_prompt = (
        "Be brief. Write each step once, as one line, and never check it."
    )
    config.objective.name = "jsd"

    if "cpu" in parts:
        config.steps = 16
        config.student.model = "HuggingFaceTB/SmolLM2-360M-Instruct"
        config.teacher.system_prompt = "Always answer in French."
        config.rollout.max_new_tokens = 16
        config.eval.every = 16
        config.eval.show = 4
    return config

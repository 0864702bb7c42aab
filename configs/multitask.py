"""The two-task setting of "Revisiting On-Policy Distillation" (arXiv 2603.25562).

configs/multitask.py        a 7B student alternates between ALFWorld and math, a teacher for each
configs/multitask.py:cpu    SmolLM2, for a laptop

An ablation gives one of the paper's rows, also after a size. Its +19.8% is `topk` over `sampled`.
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)
ABLATIONS = ("sampled", "sampled_mask", "topk", "topk_mask")

_OWN = ("data", "environment", "teacher", "rollout", "train")


def get_config(preset: str = "") -> ConfigDict:
    size = "cpu" if "cpu" in preset.split(",") else ""
    math = opd_jax.load_config(f"configs/math.py:{preset}")
    alfworld = opd_jax.load_config(f"configs/alfworld.py:{size}")
    config = opd_jax.default_config()
    config.steps = 8 if size else 400
    for section in ("student", "objective", "mask", "optimizer", "eval"):
        config[section] = math[section]
    config.rollout.top_p = alfworld.rollout.top_p = math.rollout.top_p
    config.tasks.math = _differences(math, config)
    config.tasks.alfworld = _differences(alfworld, config)
    if size:
        config.tasks.math.data.holdout = 4
    return config


def _differences(task: ConfigDict, shared: ConfigDict) -> dict[str, dict[str, object]]:
    """What a task leaves at its default follows the shared key, such as rollout.top_p."""
    return {
        name: {key: value for key, value in task[name].items() if value != shared[name][key]}
        for name in _OWN
    }

"""The two-task setting of "Revisiting On-Policy Distillation" (arXiv 2603.25562).

configs/multitask.py        a 7B student alternates between ALFWorld and math, a teacher for each
configs/multitask.py:cpu    SmolLM2, for a laptop
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)

_OWN = ("data", "environment", "teacher", "rollout", "mask", "train")


def get_config(preset: str = "") -> ConfigDict:
    math, alfworld = (opd_jax.load_config(f"configs/{n}.py:{preset}") for n in ("math", "alfworld"))
    config = opd_jax.default_config()
    config.steps = 8 if preset == "cpu" else 400
    config.student, config.optimizer = math.student, math.optimizer
    config.eval.every, config.eval.temperature, config.eval.top_p = math.eval.every, 1.0, 0.9
    config.tasks.math = _differences(math, config) | {"eval": {"sources": math.eval.sources}}
    config.tasks.alfworld = _differences(alfworld, config)
    if preset == "cpu":
        config.tasks.math.data.holdout = 4
    return config


def _differences(task: ConfigDict, shared: ConfigDict) -> dict[str, dict[str, object]]:
    """What a task leaves at its default follows the shared key, such as rollout.top_p."""
    return {
        name: {key: value for key, value in task[name].items() if value != shared[name][key]}
        for name in _OWN
    }

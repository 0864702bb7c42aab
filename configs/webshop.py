"""WebShop as in "Revisiting On-Policy Distillation" (arXiv 2603.25562). See docs/agents.md.

configs/webshop.py        a 1.5B student in the real WebShop. Name its teacher with teacher.model
configs/webshop.py:cpu    SmolLM2 in a small made-up shop, for a laptop
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)


def get_config(preset: str = "") -> ConfigDict:
    config = opd_jax.load_config(f"configs/alfworld.py:{preset}")
    config.environment.name = "webshop"
    config.environment.eval_options = {"split": "test"}
    config.mask.strings = ()
    config.mask.stop = "keep"
    config.eval.temperature = 0.4

    if preset == "cpu":
        config.environment.options = {"folder": "miniature"}
        config.data.max_prompt_tokens = 448
    else:
        config.steps = 60
        config.student.model = "Qwen/Qwen2.5-1.5B-Instruct"
        # The paper's is this model after GiGPO on WebShop, for which we know no public name.
        config.teacher.model = ""
        config.environment.max_turns = 15
        config.data.max_prompt_tokens = 4096
        config.train.updates_per_rollout = 16
    return config

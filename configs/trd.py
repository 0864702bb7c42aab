"""TRD (arXiv 2606.08432): the student drafts, the teacher rewrites, the student learns the rewrite.

configs/trd.py        a 1.5B student and a 7B teacher
configs/trd.py:cpu    SmolLM2, for a laptop

With `self`, as in :cpu,self, the student rewrites its own draft, given the answer.
See docs/methods.md.
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("cpu",)
ABLATIONS = ("self",)


def get_config(preset: str = "") -> ConfigDict:
    parts = preset.split(",")
    size = "cpu" * ("cpu" in parts)
    config = opd_jax.load_config(f"configs/{'anchored' if 'self' in parts else 'lora'}.py:{size}")
    config.responses.writer = "rewrite"
    config.objective.name = "forward_kl"
    config.objective.anchor_share = 0.0
    config.objective.student_temperature = config.objective.teacher_temperature = 1.0

    config.rollout.prompts = 4 if size else 128
    config.rollout.group_size = 1
    config.rollout.temperature = 0.6
    config.rollout.top_p = 0.95
    config.rollout.top_k = 20
    return config

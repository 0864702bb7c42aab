"""Common recipes with Qwen3 and Qwen3.5, on the math recipe's prompts and benchmarks.

configs/qwen3.py        Qwen3-1.7B from Qwen3-8B
configs/qwen3.py:moe    Qwen3-4B from Qwen3-30B-A3B, a mixture of experts
configs/qwen3.py:3.5    Qwen3.5-4B from Qwen3.5-9B, most of whose layers are Gated DeltaNet

docs/accelerators.md says what fits where. None of these has been run, and their rate is not tuned.
"""

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("moe", "3.5")

_PAIRS = {
    "": ("Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B"),
    "moe": ("Qwen/Qwen3-4B", "Qwen/Qwen3-30B-A3B"),
    "3.5": ("Qwen/Qwen3.5-4B", "Qwen/Qwen3.5-9B"),
}


def get_config(preset: str = "") -> ConfigDict:
    config = opd_jax.load_config("configs/math.py:recommended")
    config.student.model, config.teacher.model = _PAIRS[preset]
    config.data.template = (
        "{problem}\n\nReason step by step, and put the final answer in \\boxed{}."
    )
    # Both models think between the same markers, which are single tokens, so none is masked.
    config.mask.strings = ()
    config.train.updates_per_rollout = 1
    return config

"""A base model learns from its instruction-tuned sibling to answer sums. Minutes, on a laptop."""

from ml_collections import ConfigDict

import opd_jax


def get_config() -> ConfigDict:
    config = opd_jax.default_config()
    config.steps = 32
    config.student.model = "HuggingFaceTB/SmolLM2-135M"
    config.teacher.model = "HuggingFaceTB/SmolLM2-135M-Instruct"

    config.data.source = "builtin:sums"
    config.data.holdout = 16

    config.rollout.prompts = 4
    config.rollout.group_size = 2
    config.rollout.max_new_tokens = 24

    config.optimizer.learning_rate = 5e-5

    config.eval.every = 16
    config.eval.samples = 2
    config.eval.show = 4
    config.log.rollouts_every = 8
    return config

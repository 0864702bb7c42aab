"""The math recipe of "Revisiting On-Policy Distillation" (arXiv 2603.25562).

configs/math.py          the paper's 7B pair, its prompts and its five benchmarks
configs/math.py:colab    a 0.5B student and a 1.5B teacher in int8, for one 16 GB accelerator
configs/math.py:cpu      SmolLM2, for a laptop

An ablation gives one of the paper's rows, alone or after a size: configs/math.py:cpu,sampled
`recommended` stands in the same place, and gives the library's default objective and stop handling.
docs/objectives.md says when to choose which.

`fast` can be added to any of these. Its steps do not wait for their longest response, which changes
what is trained on: see docs/performance.md#long-responses.
"""

from collections.abc import Collection

from ml_collections import ConfigDict

import opd_jax

PRESETS = ("colab", "cpu")

_SAMPLED = {"objective.name": "sampled", "rollout.top_p": 1.0}
_NO_MASK = {"mask.strings": (), "mask.stop": "keep"}
# What the authors mask: the first `<` and `think` of a response, and its stop token.
_MASK = {"mask.strings": (), "mask.tokens": ("<", "think"), "mask.first_only": True}
_TAIL = {"objective.name": "topk_tail_sampled"}
# These exclude each other.
_RECIPES = {
    "recommended": {"objective.name": "reverse_kl", "mask.stop": "auto"},
    "sampled": _NO_MASK | _SAMPLED,
    "sampled_mask": _MASK | _SAMPLED,
    "sampled_top_p": _NO_MASK | {"objective.name": "sampled"},
    "topk": _NO_MASK,
    "topk_mask": _MASK,
    "topk_no_top_p": _NO_MASK | {"rollout.top_p": 1.0},
    "topk_raw": _NO_MASK | {"objective.name": "topk_raw"},
    "variant2": _NO_MASK | {"objective.support": "student", "objective.add_sampled": True},
    "variant3": _NO_MASK | {"objective.add_sampled": True},
    "variant4": _NO_MASK | _TAIL | {"objective.support": "student"},
    "variant5": _NO_MASK | _TAIL,
}
# Where responses average 1,000 tokens, one at the cap takes 16 steps.
_FAST = {"rollout.max_age": 32, "rollout.stop_loops": True}
# The names that may stand beside a size.
ABLATIONS = (*_RECIPES, "fast")

TEMPLATE = (
    "{problem}\n\n"
    "Work through this step by step between <think> and </think>. "
    "Then give the final answer in \\boxed{}."
)
BENCHMARKS = (
    "hf:HuggingFaceH4/MATH-500:test",
    "hf:HuggingFaceH4/aime_2024:train",
    "hf:math-ai/aime25:test",
    "hf:math-ai/minervamath:test",
    "hf:math-ai/olympiadbench:test",
)


def get_config(preset: str = "") -> ConfigDict:
    parts = preset.split(",")
    size, recipe = _one_of(parts, PRESETS), _one_of(parts, _RECIPES)
    config = opd_jax.default_config()
    config.steps = 400
    config.student.model = "Qwen/Qwen2.5-7B-Instruct"
    config.teacher.model = "open-thoughts/OpenThinker3-7B"

    config.data.template = TEMPLATE
    config.data.strip_instruction = True
    config.data.max_prompt_tokens = 2048
    config.data.holdout = 64

    config.rollout.prompts = 16
    config.rollout.group_size = 8
    config.rollout.max_new_tokens = 16384
    config.rollout.temperature = 1.0
    config.rollout.top_p = 0.9

    config.objective.name = "topk"
    config.objective.k = 32
    config.mask.strings = ("<think>", "</think>")
    config.mask.stop = "mask"

    config.train.updates_per_rollout = 2
    config.train.microbatch_tokens = 8192
    config.train.remat = True
    config.optimizer.learning_rate = 2e-6
    config.optimizer.weight_decay = 0.01
    config.optimizer.clip_norm = 1.0

    # An ablation changes how training samples, and not how it is scored.
    config.eval.temperature = 1.0
    config.eval.top_p = 0.9

    if not size:
        # This copy repeats each prompt about 100 times.
        config.data.source = "hf:BytedTsinghua-SIA/DAPO-Math-17k"
        config.data.drop_duplicates = True
        config.data.english_only = True
        config.eval.sources = ",".join(BENCHMARKS)
        config.eval.every = 50
        config.eval.teacher = True
    else:
        config.data.source = "builtin:word_problems"
        config.data.max_prompt_tokens = 256
        config.data.holdout = 16
    if size == "colab":
        config.steps = 100
        config.student.model = "Qwen/Qwen2.5-0.5B-Instruct"
        config.teacher.model = "open-thoughts/OpenThinker3-1.5B"
        # A T4 has no bfloat16. In float32, the exact teacher would leave no room to spare.
        config.precision.int8_teacher = True
        config.rollout.prompts = 4
        config.rollout.max_new_tokens = 1024
        config.train.microbatch_tokens = 1024
        config.optimizer.learning_rate = 1e-5
    if size == "cpu":
        config.steps = 20
        config.student.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config.teacher.model = "HuggingFaceTB/SmolLM2-360M-Instruct"
        config.rollout.prompts = 2
        config.rollout.max_new_tokens = 128
        config.train.microbatch_tokens = 512
        config.train.remat = False
        config.optimizer.learning_rate = 2e-5
        config.eval.every = 10
    config.update_from_flattened_dict(_RECIPES.get(recipe, {}))
    config.update_from_flattened_dict(_FAST if "fast" in parts else {})
    return config


def _one_of(parts: list[str], choices: Collection[str]) -> str:
    chosen = [part for part in parts if part in choices]
    if len(chosen) > 1:
        raise opd_jax.UserError(f"The presets {' and '.join(chosen)} exclude each other. Name one.")
    return chosen[0] if chosen else ""

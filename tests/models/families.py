"""A tiny model of each newer family, with every kind of layer that the family has."""

import dataclasses

import torch
import transformers

from tests import tiny

WINDOW = 6
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_DELTA = {
    "head_dim": 16,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
_GEMMA = {
    "head_dim": 12,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, FULL],
    "pad_token_id": None,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
SETTINGS = {
    "qwen3_moe": _EXPERTS | {"head_dim": 16, "num_hidden_layers": 3, "mlp_only_layers": [0]},
    "qwen3_5": _DELTA | {"tie_word_embeddings": True},
    "qwen3_5_text": _DELTA | {"layer_types": [LINEAR, LINEAR, FULL] * 2},
    "qwen3_5_moe": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 10},
    "qwen3_5_moe_text": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 10},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA | {"layer_types": [SLIDING, SLIDING, FULL] * 2 + [SLIDING]},
    "olmo3": {
        "sliding_window": WINDOW,
        "layer_types": [SLIDING, FULL],
        "pad_token_id": None,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: _YARN | {"rope_theta": 1e4},
        },
    },
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "mistral": {"sliding_window": WINDOW},
}
_QWEN_TOWER = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
_TOWERS = {
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8},
}


def make(family, seed=0, **changes):
    settings = SETTINGS[family] | changes
    if "layer_types" in settings:
        settings["num_hidden_layers"] = len(settings["layer_types"])
    if family not in _TOWERS:
        return _with_long_memory(tiny.make_model(family, seed, **settings))
    text = _with_long_memory(tiny.make_model(f"{family}_text", seed, **settings))
    tower = _TOWERS[family] | {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text.config.to_dict(),
        vision_config=tower,
        tie_word_embeddings=text.config.tie_word_embeddings,
        **({"mm_tokens_per_image": 4} if family == "gemma3" else {}),
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return whole


@torch.no_grad()
def _with_long_memory(model):
    """As it starts, a DeltaNet forgets within a token, which would hide a wrong state."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -2)
    return model


def save(folder, family, seed=0, **changes):
    model = make(family, seed, **changes)
    model.generation_config.eos_token_id = tiny.STOP_IDS[:12]
    return tiny.save_model(folder, model)


def pair(usual, folder, student, teacher, **changes):
    models = save(folder / "student", student, 1, **changes), save(folder / "teacher", teacher, 2)
    return dataclasses.replace(usual, student=models[0], teacher=models[1])

"""Model shapes for memory estimates. Those of the bundled configs are known without a download."""

from opd_jax.models import architecture, source

_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
_QWEN_7B = ("qwen2", 152064, 3584, 18944, 28, 28, 4, False)
# Sizes only: a model is always built from its own config.json.
_KNOWN = {
    "HuggingFaceTB/SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3, True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49152, 576, 1536, 30, 9, 3, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 49152, 960, 2560, 32, 15, 5, True),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 151936, 896, 4864, 24, 14, 2, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "Qwen/Qwen2.5-7B-Instruct": _QWEN_7B,
    "Qwen/Qwen2.5-32B-Instruct": ("qwen2", 152064, 5120, 27648, 64, 40, 8, False),
    "langfeng01/GiGPO-Qwen2.5-7B-Instruct-ALFWorld": _QWEN_7B,
    "open-thoughts/OpenThinker3-1.5B": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "open-thoughts/OpenThinker3-7B": _QWEN_7B,
}


def of_model(name: str) -> architecture.Architecture:
    if name in _KNOWN:
        return architecture.from_config(dict(zip(_KEYS, _KNOWN[name], strict=True)), name)
    return architecture.from_config(source.open_model(name).read_json("config.json"), name)

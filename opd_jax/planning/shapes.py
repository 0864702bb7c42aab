"""Model shapes for memory estimates. Those of the bundled configs are known without a download."""

from opd_jax.models import architecture, rope, source
from opd_jax.models.architecture import Architecture


def from_sizes(
    vocabulary: int,
    width: int,
    mlp_width: int,
    layers: int,
    heads: int,
    kv_heads: int,
    tied_head: bool = False,
    qkv_bias: bool = True,
) -> Architecture:
    """Returns a model of these sizes, which in all else is like Qwen2.5."""
    head_width, context = width // heads, 32_768
    return Architecture(
        *(vocabulary, width, mlp_width, layers, heads, kv_heads, head_width, context),
        rope=rope.from_parameters({"rope_type": "default", "rope_theta": 1e6}, head_width, context),
        norm_epsilon=1e-6,
        tied_head=tied_head,
        qkv_bias=qkv_bias,
        output_bias=False,
        mlp_bias=False,
        qk_norm=False,
    )


QWEN_1_5B = from_sizes(151936, 1536, 8960, 28, 12, 2, tied_head=True)
QWEN_7B = from_sizes(152064, 3584, 18944, 28, 28, 4)
_SMOL_135M = from_sizes(49152, 576, 1536, 30, 9, 3, tied_head=True, qkv_bias=False)
_SMOL_360M = from_sizes(49152, 960, 2560, 32, 15, 5, tied_head=True, qkv_bias=False)
# Sizes only: a model is always built from its own config.json.
_KNOWN = {
    "HuggingFaceTB/SmolLM2-135M": _SMOL_135M,
    "HuggingFaceTB/SmolLM2-135M-Instruct": _SMOL_135M,
    "HuggingFaceTB/SmolLM2-360M-Instruct": _SMOL_360M,
    "Qwen/Qwen2.5-0.5B-Instruct": from_sizes(151936, 896, 4864, 24, 14, 2, tied_head=True),
    "Qwen/Qwen2.5-1.5B-Instruct": QWEN_1_5B,
    "Qwen/Qwen2.5-7B-Instruct": QWEN_7B,
    "Qwen/Qwen2.5-32B-Instruct": from_sizes(152064, 5120, 27648, 64, 40, 8),
    "langfeng01/GiGPO-Qwen2.5-7B-Instruct-ALFWorld": QWEN_7B,
    "open-thoughts/OpenThinker3-1.5B": QWEN_1_5B,
    "open-thoughts/OpenThinker3-7B": QWEN_7B,
}


def of_model(name: str) -> Architecture:
    if name in _KNOWN:
        return _KNOWN[name]
    return architecture.from_config(source.open_model(name).read_json("config.json"), name)

"""Saves Qwen models with random weights, and a tokenizer that needs no download."""

import itertools
from pathlib import Path
from typing import Any

from benchmarks import workloads
from opd_jax.selfcheck import chain

_QWEN_TOKENS = 151_936
_SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "intermediate_size": 768, "head_dim": 64}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 8192}
# By workload, the family and its own sizes. Four experts have the weights of the dense MLP.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", {}),
    "moe": (
        "qwen3_moe",
        {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 192},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    ),
}


def write(name: str, scratch: Path) -> None:
    """Those that the workload `name` needs."""
    if name == "long":
        write_narrow(scratch, _QWEN_TOKENS, widths=(128, 256))
    if name in _FAMILIES:
        family, own = _FAMILIES[name]
        for folder in ("student", "teacher"):
            _save(str(scratch / folder), 8192, dtype="float32", family=family, **_SMALL | own)
    if (pair := workloads.workload(name, scratch)).on_gpu:
        _write_like(f"Qwen/Qwen2.5-{name.upper()}-Instruct", pair.student, seed=0)
        make_chain(pair)
        _write_like("Qwen/Qwen2.5-7B-Instruct", pair.teacher, seed=1)


def write_narrow(
    scratch: Path, tokens: int, widths: tuple[int, int], stop_every: int = 0, layers: int = 4
) -> None:
    """With `stop_every`, one token in so many is a stop token, which is then the mean length."""
    import torch

    pair = workloads.random_pair(scratch, 0, 0)
    for folder, width in zip((pair.student, pair.teacher), widths, strict=True):
        torch.manual_seed(width)
        sizes = {"vocab_size": tokens, "hidden_size": width, "intermediate_size": 3 * width}
        sizes |= {"num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2}
        _save(folder, tokens, stop_every, dtype="float32", tie_word_embeddings=False, **sizes)


def make_chain(pair: workloads.Workload) -> None:
    """Changes the saved student, so that its responses have the lengths that `pair` names."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(pair.student).requires_grad_(False)
    sizes = pair.new_tokens, model.config.vocab_size, model.config.hidden_size
    tables = model.model.embed_tokens.weight, model.lm_head.weight
    for table_VD, columns_VS in zip(tables, chain.weights(pair.lengths, *sizes), strict=True):
        table_VD.zero_()[:, : columns_VS.shape[1]] = torch.tensor(columns_VS)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.save_pretrained(pair.student)


def _write_like(name: str, folder: str, seed: int) -> None:
    import torch

    from opd_jax.planning import shapes

    shape = shapes.of_model(name)
    torch.manual_seed(seed)
    _save(
        folder,
        _QWEN_TOKENS,
        dtype="bfloat16",
        device="cuda",  # One CPU core would draw these weights for minutes.
        vocab_size=_QWEN_TOKENS,  # The peers need it to be the same in both models.
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=False,  # A chain needs a head of its own.
    )


def _save(
    folder: str,
    tokens: int,
    stop_every: int = 0,
    *,
    dtype: str,
    device: str = "cpu",
    family: str = "qwen2",
    **sizes: Any,
) -> None:
    import torch
    import transformers

    tokenizer = _tokenizer(tokens)
    config = transformers.AutoConfig.for_model(family, eos_token_id=tokenizer.eos_token_id, **sizes)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if stop_every:
        model.generation_config.eos_token_id = list(range(tokens - 1, 0, -stop_every))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(vocabulary_size: int) -> Any:
    import tokenizers
    import transformers

    specials = ["<|im_start|>", "<|im_end|>"]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Merging pairs of letters keeps the prompts near 150 tokens.
    merges = list(itertools.product("Ġetaoinshrdlu", repeat=2))
    fillers = (f"#{number}" for number in itertools.count())
    words = itertools.chain(alphabet, map("".join, merges), fillers)
    vocabulary = dict(zip(words, range(vocabulary_size - len(specials)), strict=False))
    # A chain stops at the last id.
    vocabulary |= {word: len(vocabulary) + place for place, word in enumerate(specials)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary,
        merges=merges,
        unk_token=None,
        eos_token=specials[1],
        pad_token=specials[1],
    )
    tokenizer.add_special_tokens({"additional_special_tokens": specials[:1]})
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tokenizer

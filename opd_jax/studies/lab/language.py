"""Writes the lab's tokenizers, and models with random weights, as Hugging Face folders."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import tokenizers
import transformers

from opd_jax.models import families, weights
from opd_jax.models.decoder import Decoder
from opd_jax.studies.lab import journeys

VOCABULARY = 512
RULE, HINT = "careful", "{problem} hint {privileged}"
CORRECTION = "{draft} again {problem}"

_UNKNOWN = "<|unknown|>"
_TEMPLATE = "{% for message in messages %} {{ message.content }}{% endfor %} :"
_WORD = r" [a-z]+(?:-[a-z]+)?| [.;:]"
_HEAD_WIDTH = 16


class Dialect(NamedTuple):
    """Both have one vocabulary, as the paper's two models do."""

    marker_parts: tuple[str, ...]
    stop: str


USUAL = Dialect(("</", "<", "think", ">"), "<|end|>")
ODD = Dialect(("</th", "<th", "ink", ">"), "<|stop|>")


def _tokens() -> list[str]:
    roads = [road for of_map in journeys.ROADS.values() for road in of_map]
    words = [*journeys.TOWNS, *journeys.DAYS, *roads, *journeys.INNS]
    words += [f"{day}-{road}" for day in journeys.DAYS for road in roads]
    texts = *journeys.USUAL_FORMS, *journeys.FOREIGN_FORMS, journeys.CLOSING, HINT, CORRECTION
    tokens = [_UNKNOWN, USUAL.stop, ODD.stop, *USUAL.marker_parts, *ODD.marker_parts, " "]
    tokens += re.findall(_WORD, " ".join(["", *words, *texts, RULE, ":"]))
    tokens = list(dict.fromkeys(tokens))
    return tokens + [f"<|spare{n}|>" for n in range(VOCABULARY - len(tokens))]


def save_dialect(folder: Path, dialect: Dialect) -> None:
    """Replaces the tokenizer and the stop token of the model in `folder`."""
    ids = {token.replace(" ", "Ġ"): index for index, token in enumerate(_tokens())}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=_UNKNOWN))
    pieces = tokenizers.Regex("|".join([_WORD, *dialect.marker_parts]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(pieces, behavior="isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_UNKNOWN, USUAL.stop, ODD.stop])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=dialect.stop, chat_template=_TEMPLATE
    ).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[dialect.stop]}))


def save_random_model(folder: Path, width: int) -> None:
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": width // _HEAD_WIDTH,
        "num_key_value_heads": width // _HEAD_WIDTH,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    shape, random = families.architecture(config, folder.name), np.random.default_rng(width)
    tensors = {}
    for name, weight in weights.by_name(Decoder(shape)).items():
        size = weight.shape[1:] if weights.is_stacked(name) else weight.shape
        for part in weights.hugging_face_names(name, shape):
            values = np.ones(size) if len(size) == 1 else random.normal(0, size[1] ** -0.5, size)
            tensors[part] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_dialect(folder, USUAL)

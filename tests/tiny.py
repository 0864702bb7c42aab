"""Tiny random models, built by transformers, and a config that trains them in seconds."""

import dataclasses
import json
import shlex
from pathlib import Path

import jax
import pytest
import tokenizers
import torch
import transformers

import opd_jax
from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import families, importing, source

SHARED = Path(__file__).resolve().parents[2] / "shared"

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% endif %}"
)
BRACKETS = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}[you]"

MERGES = [("t", "h"), ("i", "n"), ("in", "k"), ("<", "th"), ("th", "ink"), ("e", "r"), (">", "Ċ")]
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TOKENS = 256 + len(MERGES) + len(SPECIALS)
END_OF_TEXT, IM_START, IM_END = range(TOKENS - 3, TOKENS)
# So many that a random model stops at all sorts of lengths.
STOP_IDS = [IM_END, *range(100, 130)]

PROMPTS = [f"{'why ' * (i % 4)}is {i} + {i * i} odd?" for i in range(12)]


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED / name


def make_tokenizer(
    template=CHATML, *, eos="<|im_end|>", merges=MERGES, adds_bos=False, specials=SPECIALS
):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = sorted(byte_level.alphabet()) + ["".join(merge) for merge in merges]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: index for index, word in enumerate(words)}, merges)
    )
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(specials)
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", END_OF_TEXT)]
        )
    # The pad token is the stop token, as in many real models.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|endoftext|>",
        eos_token=eos,
        pad_token=eos,
        chat_template=template,
    )


def make_model(family="qwen2", seed=0, **settings):
    defaults = {
        "vocab_size": TOKENS,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": IM_END,
    }
    if family == "qwen3":
        defaults["head_dim"] = 16
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **defaults | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Biases start at 0 and norms at 1, which would hide a mix-up of either.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save_model(folder, model, tokenizer=None, **saving):
    model.save_pretrained(folder, **saving)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return Path(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_decoder(name, **options):
    files = source.open_model(str(name))
    shape = families.architecture(files.read_json("config.json"), files.name)
    return importing.load(files, shape, sharding.make_mesh(schema.Mesh(), jax.devices()), **options)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def resuming(refusal):
    """The overrides that a shell would make of a refusal's flags."""
    flags = shlex.split(str(refusal).partition("To resume it, add: ")[2])
    return dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)


@dataclasses.dataclass(frozen=True)
class Pair:
    student: Path
    teacher: Path
    data: Path

    def overrides(self, changes=None):
        return {
            "student.model": str(self.student),
            "teacher.model": str(self.teacher),
            "data.source": str(self.data),
            "data.holdout": 3,
            "steps": 2,
            "rollout.prompts": 3,
            "rollout.group_size": 4,
            "rollout.max_new_tokens": 12,
            "objective.name": "topk",
            "objective.k": 8,
            "optimizer.learning_rate": 1e-3,
            "optimizer.schedule": "constant",
            "eval.every": 0,
            "log.rollouts_every": 1,
            "log.tensorboard": False,
        } | (changes or {})

    def config(self, changes=None):
        return opd_jax.load_config(overrides=self.overrides(changes))

    def flags(self, changes=None):
        return [f"--config.{key}={value}" for key, value in self.overrides(changes).items()]


def save_pair(folder):
    """Two models that differ wherever they may: family, width, template and head padding."""
    student = make_model("llama", seed=1, vocab_size=272, tie_word_embeddings=True)
    teacher = make_model("qwen3", seed=2, vocab_size=288, hidden_size=48, tie_word_embeddings=False)
    for model in (student, teacher):
        model.generation_config.eos_token_id = STOP_IDS
    return Pair(
        save_model(folder / "student", student),
        save_model(folder / "teacher", teacher, make_tokenizer(BRACKETS)),
        write_jsonl(folder / "data.jsonl", [{"prompt": prompt} for prompt in PROMPTS]),
    )

"""The models, prompts and sizes that both sides of a benchmark run."""

import dataclasses
import itertools
from pathlib import Path

TOP_P = 0.9
LEARNING_RATE = 1e-6

# About 90 tokens each inside SmolLM2's chat template.
PROMPTS = (
    "A bakery makes 48 rolls every morning and sells them in bags of 6. On Monday it sold 5 bags "
    "before noon and 2 more bags after noon. Each bag costs 4 dollars. How much money did the "
    "bakery take, and how many rolls were left over?",
    "A train leaves the station with 120 passengers. At the first stop a quarter of them get off "
    "and 18 get on. At the second stop half of the passengers get off and 7 get on. How many "
    "passengers are on the train after the second stop?",
)


@dataclasses.dataclass(frozen=True)
class Workload:
    student: str
    teacher: str
    group_size: int
    new_tokens: int

    @property
    def rows(self) -> int:
        return len(PROMPTS) * self.group_size

    @property
    def tokens_per_step(self) -> int:
        return self.rows * self.new_tokens


def workload(name: str, scratch: Path) -> Workload:
    if name == "smol":
        family = "HuggingFaceTB/SmolLM2"
        return Workload(f"{family}-135M-Instruct", f"{family}-360M-Instruct", 8, 128)
    return Workload(str(scratch / "long-student"), str(scratch / "long-teacher"), 4, 1024)


def write_long_pair(scratch: Path) -> None:
    """Saves two narrow random Qwen2 models with a vocabulary of Qwen's size."""
    write_random_pair(workload("long", scratch), 151_936, widths=(128, 256))


def write_random_pair(
    pair: Workload, vocabulary_size: int, widths: tuple[int, int], stop_every: int = 0
) -> None:
    """With `stop_every`, one token in so many is a stop token, which is then the mean length."""
    import tokenizers
    import torch
    import transformers

    specials = ["<|im_start|>", "<|im_end|>"]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # Merging pairs of letters keeps the prompts near 150 tokens.
    merges = list(itertools.product("Ġetaoinshrdlu", repeat=2))
    fillers = (f"#{number}" for number in itertools.count())
    words = itertools.chain(alphabet, map("".join, merges), fillers)
    vocabulary = dict(zip(words, range(vocabulary_size - len(specials)), strict=False))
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
    for folder, width in zip((pair.student, pair.teacher), widths, strict=True):
        torch.manual_seed(width)
        config = transformers.Qwen2Config(
            vocab_size=vocabulary_size,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=False,
            eos_token_id=tokenizer.eos_token_id,
        )
        model = transformers.Qwen2ForCausalLM(config)
        if stop_every:
            model.generation_config.eos_token_id = list(range(vocabulary_size - 1, 0, -stop_every))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

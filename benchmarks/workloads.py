"""The models, prompts and sizes that both sides of a benchmark run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

TOP_P = 0.9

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
    on_gpu: bool = False
    lora_rank: int = 0
    # A workload of `selfcheck.chain`, under a cap of `new_tokens`. Without one, none stops early.
    lengths: str = ""

    @property
    def learning_rate(self) -> float:
        """A chain has to stay as it is. The update does the same work at a rate of 0."""
        return 0.0 if self.lengths else 1e-6

    @property
    def fewest_tokens(self) -> int:
        return 0 if self.lengths else self.new_tokens

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"

    @property
    def rows(self) -> int:
        return len(PROMPTS) * self.group_size

    @property
    def tokens_per_step(self) -> int:
        return self.rows * self.new_tokens

    def settings(self, scratch: Path) -> dict[str, Any]:
        """As config keys. The prompts are saved in `scratch`."""
        data = scratch / "prompts.jsonl"
        data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
        return {
            "student.model": self.student,
            "teacher.model": self.teacher,
            "data.source": str(data),
            "objective.name": "topk",
            "mask.stop": "keep",
            "precision.compute": self.dtype,
            "lora.rank": self.lora_rank,
            "rollout.prompts": len(PROMPTS),
            "rollout.group_size": self.group_size,
            "rollout.max_new_tokens": self.new_tokens,
            "rollout.top_p": TOP_P,
            "rollout.ignore_stop": not self.lengths,
            "optimizer.learning_rate": self.learning_rate,
            "optimizer.schedule": "constant",
            "eval.every": 0,
        }

    def adapters(self) -> Any:
        """The same adapters for peft, if there are any."""
        if not self.lora_rank:
            return None
        import peft

        return peft.LoraConfig(r=self.lora_rank, lora_alpha=32, target_modules="all-linear")


def workload(name: str, scratch: Path) -> Workload:
    family = "HuggingFaceTB/SmolLM2"
    small, large = (str(scratch / folder) for folder in ("1.5b", "7b"))
    return {
        "smol": Workload(f"{family}-135M-Instruct", f"{family}-360M-Instruct", 8, 128),
        "long": random_pair(scratch, 4, 1024),
        **dict.fromkeys(("dense", "moe", "qwen3_5"), random_pair(scratch, 32, 128)),
        "1.5b": Workload(small, large, 64, 2048, on_gpu=True, lengths="early"),
        # All its weights, with Adam's moments and gradients, would take 122 GB.
        "7b": Workload(
            f"{large}-student", large, 64, 2048, on_gpu=True, lora_rank=16, lengths="early"
        ),
    }[name]


def random_pair(scratch: Path, group_size: int, new_tokens: int, lengths: str = "") -> Workload:
    """Of the models that `random_models.write_narrow` saves."""
    folders = str(scratch / "student"), str(scratch / "teacher")
    return Workload(*folders, group_size, new_tokens, lengths=lengths)

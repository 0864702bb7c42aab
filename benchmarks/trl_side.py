"""Times TRL's distillation trainer on one workload."""

import itertools
import time
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

from benchmarks import workloads


class _StepClock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())

    on_step_end = on_train_begin


def measure(
    workload: workloads.Workload, steps: int, scratch: Path, microbatch_rows: int, **settings: Any
) -> dict[str, Any]:
    rows = [
        {"prompt": [{"role": "user", "content": prompt}]}
        for prompt in workloads.PROMPTS
        for _ in range(workload.group_size)
    ]
    settings = {
        "generation_kwargs": {"min_new_tokens": workload.fewest_tokens},
        "learning_rate": workload.learning_rate,
    } | settings
    arguments = trl.DistillationConfig(
        output_dir=str(scratch / "trl"),
        max_steps=steps,
        per_device_train_batch_size=microbatch_rows,
        gradient_accumulation_steps=workload.rows // microbatch_rows,
        max_completion_length=workload.new_tokens,
        top_p=workloads.TOP_P,
        model_init_kwargs={"dtype": workload.dtype if workload.lora_rank else "float32"},
        teacher_model_init_kwargs={"dtype": workload.dtype},
        bf16=workload.on_gpu,
        use_cpu=not workload.on_gpu,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        pad_to_multiple_of=None,  # The default pads every prompt to 128 tokens.
        shuffle_dataset=False,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    clock = _StepClock()
    trainer = trl.DistillationTrainer(
        model=workload.student,
        teacher_model=workload.teacher,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows * steps),
        callbacks=[clock],
        peft_config=workload.adapters(),
    )
    trainer.train()
    lengths = [log["completions/mean_length"] for log in trainer.state.log_history[:steps]]
    return {
        "step_seconds": [end - start for start, end in itertools.pairwise(clock.marks)],
        "tokens_per_step": [length * workload.rows for length in lengths],
    }

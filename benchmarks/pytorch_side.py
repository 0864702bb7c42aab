"""A plain PyTorch and transformers step of the top-K loss: the peer where TRL is absent."""

import time
from typing import Any

import torch
import transformers

from benchmarks import workloads

_K = 32


def prompts(workload: workloads.Workload) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.student, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in workloads.PROMPTS]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def generate(model: Any, workload: workloads.Workload, prompts: Any) -> torch.Tensor:
    """[rows, prompt and response]."""
    return model.generate(
        **prompts,
        do_sample=True,
        top_p=workloads.TOP_P,
        top_k=0,
        num_return_sequences=workload.group_size,
        min_new_tokens=workload.new_tokens,
        max_new_tokens=workload.new_tokens,
    )


def loss(student: Any, teacher: Any, ids: torch.Tensor, real: torch.Tensor, new: int) -> Any:
    """The mean over the last `new` tokens of rows that are padded on the left."""
    inputs = {
        "input_ids": ids[:, :-1],
        "attention_mask": real[:, :-1],
        "position_ids": (real.cumsum(1) - 1).clamp(min=0)[:, :-1],
        "logits_to_keep": new,
        "use_cache": False,
    }
    with torch.no_grad():
        top, support = teacher(**inputs).logits.topk(_K)
    log_p = student(**inputs).logits.gather(-1, support).float().log_softmax(-1)
    return (log_p.exp() * (log_p - top.float().log_softmax(-1))).sum(-1).mean()


def measure(workload: workloads.Workload, steps: int, microbatch_rows: int) -> dict[str, Any]:
    device, dtype = "cuda" if workload.on_gpu else "cpu", getattr(torch, workload.dtype)
    load = transformers.AutoModelForCausalLM.from_pretrained
    teacher = load(workload.teacher, dtype=dtype).to(device)
    student = load(workload.student, dtype=dtype if workload.lora_rank else torch.float32).to(
        device
    )
    if workload.lora_rank:
        import peft

        student = peft.get_peft_model(student, workload.adapters())
    trained = [weight for weight in student.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, workloads.LEARNING_RATE, fused=True)
    batch, new = prompts(workload).to(device), workload.new_tokens
    real = batch["attention_mask"].repeat_interleave(workload.group_size, 0)
    real = torch.nn.functional.pad(real, (0, new), value=1)

    def mixed() -> Any:
        return torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16)

    seconds, tokens = [], []
    for _ in range(steps):
        started = time.perf_counter()
        with mixed():
            ids = generate(student, workload, batch)
        for rows in zip(ids.split(microbatch_rows), real.split(microbatch_rows), strict=True):
            with mixed():
                part = loss(student, teacher, *rows, new) * len(rows[0]) / len(ids)
            part.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        if workload.on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        tokens.append(ids[:, batch["input_ids"].shape[1] :].numel())
    return {"step_seconds": seconds, "tokens_per_step": tokens}

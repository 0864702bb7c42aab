"""A greedy evaluation by opd_jax, and the same prompts through transformers' `generate`."""

import argparse
import re
import tempfile
from pathlib import Path
from typing import Any

import opd_jax
from benchmarks import compare
from opd_jax import storage
from opd_jax.grading import GraderPool

TEMPLATE = "{problem}\nThink step by step, and put the final answer in \\boxed{}."


def last_number(attempt: opd_jax.Attempt) -> bool:
    """Small models rarely box their answer, so they are usually scored this way."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", attempt.response.replace(",", ""))
    return bool(numbers) and float(numbers[-1]) == float(attempt.answer.replace(",", ""))


def _ours(options: argparse.Namespace, workdir: str, grader: Any) -> list[dict[str, Any]]:
    overrides = {
        "student.model": options.model,
        "precision.compute": "float32",
        "eval.sources": options.source,
        "eval.template": options.template,
        "eval.max_problems": options.problems,
        "eval.max_new_tokens": options.tokens,
        "eval.batch_size": options.batch,
        "eval.temperature": 0,
        "eval.samples": 1,
        "eval.grader": grader,
    }
    result = opd_jax.evaluate(opd_jax.load_config(overrides=overrides), workdir)
    (answers,) = Path(result.path).glob("*.jsonl")
    return storage.read_json_lines(answers)


def _theirs(options: argparse.Namespace, prompts: list[str]) -> tuple[list[list[int]], list[str]]:
    import transformers

    # In transformers 5, AutoTokenizer can give other ids than the model's own tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        options.model, padding_side="left"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    responses = []
    for first in range(0, len(prompts), options.batch):
        chats = [[{"role": "user", "content": p}] for p in prompts[first : first + options.batch]]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**batch, do_sample=False, max_new_tokens=options.tokens)
        for ids in output[:, batch["input_ids"].shape[1] :].tolist():
            stop = tokenizer.eos_token_id
            responses.append(ids[: ids.index(stop) + 1] if stop in ids else ids)
    texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
    return responses, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="problems with answers, such as GSM8K's test set")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--template", default=TEMPLATE)
    parser.add_argument("--problems", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--workdir", help="keeps opd_jax's answers there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # The second call only grades the first one's answers again.
        ours = {
            grader: compare.in_fresh_process(_ours, options, options.workdir or scratch, grader)
            for grader in (None, last_number)
        }
    rows = ours[None]
    prompts = [options.template.replace("{problem}", row["problem"]) for row in rows]
    ids, texts = compare.in_fresh_process(_theirs, options, prompts)
    same = sum(row["response_ids"] == tokens for row, tokens in zip(rows, ids, strict=True))
    print(f"{same} of {len(rows)} responses are the same, token for token.")

    theirs = [
        opd_jax.Attempt(prompt, text, row["answer"], truncated=len(tokens) == options.tokens)
        for prompt, text, row, tokens in zip(prompts, texts, rows, ids, strict=True)
    ]
    for grader, graded in ours.items():
        with GraderPool(grader) as graders:
            right = sum(grade.correct for grade in graders.submit(theirs).result())
        print(
            f"Right by {'the last number' if grader else 'the built-in grader'}: "
            f"{sum(row['correct'] for row in graded)} in opd_jax, {right} in transformers."
        )


if __name__ == "__main__":
    main()

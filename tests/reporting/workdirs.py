"""Workdirs written by hand, and what the tests read back from a page."""

import html
import json
import math
import re

import numpy as np

from opd_jax.evaluation import statistics


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_lines = isinstance(rows, list)
    path.write_text("".join(json.dumps(row) + "\n" for row in (rows if is_lines else [rows])))


def run(folder, metrics=None, **config):
    settings = {"steps": 2, "eval": {"every": 2}, "teacher": {"model": "big"}} | config
    write(folder / "config.json", {"format_version": 1, "config": settings})
    # A loss that was not finite makes a step, and costs no chart.
    write(folder / "metrics.jsonl", metrics or [{"step": s, "train/loss": None} for s in (1, 2)])
    return folder


def log(folder, step, scalars):
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": step, **scalars}) + "\n")


def response(tokens, student=0.5, teacher=0.25, **fields):
    """`student` and `teacher` are probabilities: one for all tokens, or one for each."""
    student, teacher = (np.broadcast_to(p, len(tokens)) for p in (student, teacher))
    ids = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    return {
        "prompt": "a question",
        "response": "".join(tokens),
        "response_ids": [ids[token] for token in tokens],
        "tokens": list(tokens),
        "loss_mask": [1] * len(tokens),
        "student_logprobs": [p and math.log(p) for p in student.tolist()],
        "teacher_logprobs": [q and math.log(q) for q in teacher.tolist()],
    } | fields


def evaluate(folder, step, source, correct, task="", problems="sum", **conditions):
    place = folder / "eval" / str(step) / task
    write(
        place / f"{source}.jsonl",
        [
            {"index": i, "problem": f"{problems} {i}", "answer": "1", "correct": bool(is_right)}
            for i, is_right in enumerate(correct)
        ],
    )
    path = place / "evaluation.json"
    record = json.loads(path.read_text()) if path.exists() else {"sources": {}}
    record["sources"][source] = {"prompts_digest": problems, **conditions}
    write(path, record)
    estimate = statistics.rate(np.array(correct, float))
    name = "/".join(filter(None, ("eval", task, source, "pass@1")))
    log(
        folder,
        step,
        {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high},
    )


def hold_out(folder, step, kls):
    rows = [{"problem": f"p{i}", "kl": kl, "response_ids": [1, 2]} for i, kl in enumerate(kls)]
    write(folder / "eval" / str(step) / "holdout.jsonl", rows)
    log(folder, step, {"eval/kl": float(np.mean(kls))})


def text(page, section):
    body = re.search(rf'<section id="{section}".*?</section>', page, re.DOTALL)[0]
    body = re.sub(r"<script.*?</script>|<[^>]*>", " ", body, flags=re.DOTALL)
    return " ".join(html.unescape(body).split())


def shown_tokens(page):
    body = page.partition('<section id="responses"')[2]
    return [json.loads(data) for data in re.findall(r'application/json">(.*?)</script>', body)]

"""Samples SmolLM2's responses to GSM8K with and without drafting, and replays other drafters.

A replay gives every response all the lanes that it wants, and writes all responses side by side.
"""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import opd_side, workloads
from opd_jax.sampling import drafts
from opd_jax.sampling.generator import Generator
from opd_jax.setup import devices

_GROUP, _DRAFTS = 8, 7
# Whose tokens a drafter has seen beside the prompt's, and the contexts that it looks up.
_DRAFTERS = (
    ("response", (3,)),
    ("response", drafts.ORDERS),
    ("group", (3,)),
    ("group", drafts.ORDERS),
    ("group", (*drafts.ORDERS, 1)),
    ("step", drafts.ORDERS),
)


def replay(
    prompts: Sequence[Sequence[int]],
    responses: Sequence[list[int]],
    scope: str,
    orders: Sequence[int],
) -> str:
    texts, table = [list[int]() for _ in responses], dict[tuple[int, ...], int]()
    size = {"response": 1, "group": _GROUP, "step": len(responses)}[scope]

    def keys(row: int, text: list[int]) -> list[tuple[int, ...]]:
        return [(row // size, *text[-order:]) for order in orders]

    def write(row: int, tokens: Sequence[int]) -> None:
        for token in tokens:
            table.update(dict.fromkeys(keys(row, texts[row]), token))
            texts[row].append(token)

    def guesses(row: int) -> list[int]:
        found = list[int]()
        while len(found) < _DRAFTS and (
            known := [k for k in keys(row, texts[row] + found) if k in table]
        ):
            found.append(table[known[0]])
        return found

    for row in range(len(responses)):
        write(row, prompts[row // _GROUP])
    left, passes, row_passes, guessed = dict(enumerate(responses)), 0, 0, 0
    while left:
        for row, own in {row: guesses(row) for row in left}.items():
            count = 1 + int(
                np.cumprod([a == b for a, b in zip(own, left[row][:-1], strict=False)]).sum()
            )
            write(row, left[row][:count])
            left[row], row_passes, guessed = left[row][count:], row_passes + 1, guessed + len(own)
        left, passes = {row: rest for row, rest in left.items() if rest}, passes + 1
    tokens = sum(map(len, responses))
    return (
        f"{scope}, contexts of {orders}: {tokens / row_passes:.2f} tokens a response and pass, "
        f"{(tokens - row_passes) / max(guessed, 1):.0%} of guesses true, {passes} passes"
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", default="hf:openai/gsm8k:main:train")
    parser.add_argument("--prompts", type=int, default=8)


def run(options: argparse.Namespace, scratch: Path) -> Iterator[str]:
    changes = {
        "data.source": options.data,
        "rollout.prompts": options.prompts,
        "rollout.max_new_tokens": 512,
        "rollout.ignore_stop": False,
    }
    task = opd_side.task_of(workloads.workload("smol", scratch), scratch, **changes)
    model = devices.load(task.pair.student, task.mesh, task.backend.dtype)
    student = Generator(model, task.pair.tables, task.backend, task.mesh, stream=(0, 1))
    prompts, found = [example.student_ids for example in task.data.for_step(1)], []
    for count in (0, _DRAFTS):
        rollout = dataclasses.replace(task.settings.rollout, draft_tokens=count)
        request = student.request(prompts, rollout, max(map(len, prompts)), range(len(prompts)))
        (rows, counts), seconds = opd_side.timed_program(student.program(rollout, request))
        found.append([ids for ids, _ in rows.responses()])
        yield (
            f"draft_tokens={count}: {seconds:.1f} s, {counts.passes} passes, "
            f"{counts.drafted_tokens} of {counts.kept_tokens} tokens drafted"
        )
    same = sum(plain == drafted for plain, drafted in zip(*found, strict=True))
    yield f"{same} of {len(found[0])} responses are the same"
    for drafter in _DRAFTERS:
        yield replay(prompts, found[0], *drafter)

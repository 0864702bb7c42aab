"""Grades each benchmark's references against themselves and against each other.

python -m benchmarks.grading FOLDER [--problems=N] [--others=N]

FOLDER holds math500.json, aime24.parquet, aime25.json, minerva.json, olympiadbench.json and
gsm8k.jsonl.
"""

import argparse
import collections
import dataclasses
import json
import random
import re
import time
from fractions import Fraction
from pathlib import Path

import math_verify
import pyarrow.parquet

from opd_jax.grading import Attempt, GraderPool, equivalence, extraction, notation, quantities

FILES = (
    "math500.json",
    "aime24.parquet",
    "aime25.json",
    "minerva.json",
    "olympiadbench.json",
    "gsm8k.jsonl",
)
CHECKS = ("own", "parsed", "rewritten", "others", "nearest")

_NUMBER = re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?(?:e[+-]?\d+)?")
_FRACTION = re.compile(r"(-?)\\d?frac\{(\d+)\}\{(\d+)\}")


@dataclasses.dataclass(frozen=True)
class Outcome:
    answer: str
    reference: str
    passed: bool
    status: str
    by_text: bool


def references(file: Path) -> list[str]:
    if file.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(file).to_pylist()
        return [row["reward_model"]["ground_truth"] for row in rows]
    text = file.read_text(encoding="utf-8")
    rows = json.loads(text) if file.suffix == ".json" else map(json.loads, text.splitlines())
    return [row["answer"] for row in rows]


def written(reference: str) -> str:
    """What a model would box. This and `number` share no code with the grader."""
    return re.sub(r"(?<!\\)\$", "", reference.split("####")[-1]).strip()


def number(answer: str) -> Fraction | None:
    if fraction := _FRACTION.fullmatch(answer):
        return Fraction(int(fraction[1] + fraction[2]), int(fraction[3]))
    return Fraction(answer.replace(",", "")) if _NUMBER.fullmatch(answer) else None


def rewritten(answer: str) -> str:
    """The same answer in a form that only mathematics can match."""
    if (value := number(answer)) is not None:
        return rf"\frac{{{3 * value.numerator}}}{{{3 * value.denominator}}}"
    if "," in answer and not re.search(r"[()\[\]]|\\[{!]", answer):
        return ", ".join(reversed(answer.split(",")))
    if re.search(r"[,=<>%]|\\(?:text|mbox|begin|in|[gl]e[^f]|pm|cup|\$)", answer):
        return _respaced(answer)
    return rf"1 + {answer} - 1".replace("+ -", "- ")


def _respaced(answer: str) -> str:
    """For tuples, relations, matrices and words, which cannot be added to."""
    spaced = re.sub(r",(?!\\!)|=|&", r" \g<0> ", answer)
    return spaced.replace(r"\frac", r"\dfrac").replace(r"\text{", r"\textbf{")


def kind(answer: str) -> str:
    kinds = {
        "program code": r"np\.",
        "derivative": r"\\prime|\\d?dot\b|\\frac\{d",
        "relation": r"[=<>]|\\[gl]eq",
        "list, tuple or interval": r",",
        "words or units": r"\\text|\\mbox|\\circ|%",
    }
    if number(answer) is not None:
        return "number"
    return next((name for name, marks in kinds.items() if re.search(marks, answer)), "expression")


def is_read(attempt: Attempt) -> bool:
    """A grader that takes no shortcut: both sides are parsed, and math-verify must agree."""
    sides = extraction.reference_answer(attempt.answer), extraction.final_answer(attempt)
    parsed = [
        equivalence.parse(quantities.split(notation.bare(s)).scaled, real=True) for s in sides
    ]
    return all(p is not None for p in parsed) and math_verify.verify(*parsed)


def measure(
    file: Path, pool: GraderPool, strict_pool: GraderPool, problems: int | None, others: int
) -> dict[str, list[Outcome]]:
    rng = random.Random(0)
    everything = references(file)
    chosen = rng.sample(everything, min(problems or len(everything), len(everything)))
    answers = sorted({written(reference) for reference in everything})
    values = {answer: number(answer) for answer in answers}

    pairs = collections.defaultdict(list)
    for reference in chosen:
        own = written(reference)
        value = values[own]
        # Pairs that are not both plain numbers count as unequal whenever their text differs.
        unequal = [a for a in answers if a != own and (value is None or values[a] != value)]
        pairs["own"].append((own, reference))
        if rewritten(own) != own:
            pairs["rewritten"].append((rewritten(own), reference))
        pairs["others"] += [(a, reference) for a in rng.sample(unequal, min(others, len(unequal)))]
        if value is not None:
            numbers = [a for a in unequal if values[a] is not None]
            pairs["nearest"].append((min(numbers, key=lambda a: abs(values[a] - value)), reference))
    pairs["parsed"] = pairs["own"]
    return {
        check: _outcomes(
            strict_pool if check == "parsed" else pool,
            pairs[check],
            expected=check not in ("others", "nearest"),
        )
        for check in CHECKS
    }


def _outcomes(pool: GraderPool, pairs: list[tuple[str, str]], *, expected: bool) -> list[Outcome]:
    attempts = [Attempt("", rf"So it is $\boxed{{{a}}}$.", reference) for a, reference in pairs]
    outcomes = []
    for (answer, reference), grade in zip(pairs, pool.submit(attempts).result(), strict=True):
        own = written(reference)
        by_text = notation.plainly_equal(notation.bare(answer), notation.bare(own)) is not None
        passed = grade.status == "graded" and grade.correct == expected
        outcomes.append(Outcome(answer, own, passed, grade.status, by_text))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--problems", type=int, help="a sample of each benchmark; default: all")
    parser.add_argument("--others", type=int, default=5, help="wrong answers tried a problem")
    arguments = parser.parse_args()

    start = time.monotonic()
    exceptions = collections.defaultdict(list)
    print("Passed / tried (the same text, or two integers)\n")
    print("| Benchmark |", " | ".join(CHECKS), "|\n" + "| --- " * (len(CHECKS) + 1) + "|")
    with GraderPool(workers=1) as pool, GraderPool(is_read, workers=1) as strict_pool:
        for name in FILES:
            file = arguments.folder / name
            cells = []
            results = measure(file, pool, strict_pool, arguments.problems, arguments.others)
            for check, outcomes in results.items():
                by_text = 0 if check == "parsed" else sum(o.by_text for o in outcomes)
                cells.append(f"{sum(o.passed for o in outcomes)} / {len(outcomes)} ({by_text})")
                for outcome in (o for o in outcomes if not o.passed):
                    cause = (
                        kind(outcome.reference) if outcome.status == "graded" else outcome.status
                    )
                    exceptions[check, cause].append((file.stem, outcome))
            print(f"| {file.stem} |", " | ".join(cells), "|", flush=True)
    for (check, cause), found in sorted(exceptions.items()):
        print(f"\n{check}, {cause}: {len(found)}")
        for benchmark, outcome in found:
            print(f"  {benchmark}: {outcome.answer}   against   {outcome.reference}")
    print(f"\n{time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

"""SmolLM2-135M learns sums from -360M-Instruct, with `topk` and with `sampled`.

The same command resumes.
"""

import argparse
import json
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import opd_jax
from opd_jax.evaluation import scores
from opd_jax.tasks import builtin

TEST_PROBLEMS = 200
SETTINGS = {
    "student.model": "HuggingFaceTB/SmolLM2-135M",
    "teacher.model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "data.template": "{problem} Answer in one short sentence.",
    "data.holdout": 0,
    "rollout.prompts": 4,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 24,
    # The two stop with different tokens, and a masked stop would never be learnt.
    "mask.stop": "merge",
    "optimizer.learning_rate": 2e-5,
    "eval.every": 0,
    "eval.top_p": 0.9,
    "eval.batch_size": 32,
    "log.tensorboard": False,
}
ARMS: dict[str, dict[str, Any]] = {
    "topk": {},
    "sampled": {"objective.name": "sampled", "rollout.top_p": 1.0},
}


def _write_problems(folder: Path, test_problems: int) -> None:
    problems = builtin.generate("sums")
    random.Random(0).shuffle(problems)
    test, train = problems[:test_problems], problems[test_problems:]
    folder.mkdir(parents=True, exist_ok=True)
    # A source without answers is scored by its KL.
    for name, part in {"train": train, "test": test, "ungraded": test}.items():
        rows = [
            {"prompt": p.text} | ({} if name == "ungraded" else {"answer": p.answer}) for p in part
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(folder: Path, settings: Mapping[str, Any], test_problems: int = TEST_PROBLEMS) -> str:
    _write_problems(folder, test_problems)
    shared = {**settings, "data.source": str(folder / "train.jsonl")}
    # With a grader every source is graded, so the KL takes an evaluation of its own.
    graders = {"test": opd_jax.load_config("configs/grpo.py:cpu").eval.grader, "ungraded": None}
    sections, paths = [], {}

    def score(name: str, model: str, sources: Iterable[str] = graders) -> None:
        metrics: dict[str, float] = {}
        for source in sources:
            changes = {
                "student.model": model,
                "eval.sources": str(folder / f"{source}.jsonl"),
                "eval.grader": graders[source],
            }
            config = opd_jax.load_config(overrides=shared | changes)
            result = opd_jax.evaluate(config, folder / "scores" / name / source)
            paths[name, source] = result.path
            metrics |= result.metrics
        sections.append(f"{name}\n{_scores(metrics)}")

    for arm, changes in ARMS.items():
        trained = opd_jax.train(opd_jax.load_config(overrides=shared | changes), folder / arm)
        score(arm, str(trained.export_path))
    score("student", shared["student.model"])
    score("teacher", shared["teacher.model"], ["test"])
    for source in graders:
        difference = opd_jax.compare(paths["sampled", source], paths["topk", source])
        sections.append(f"topk minus sampled\n{scores.as_table(difference, '+')}")
    return "\n\n".join(sections)


def _scores(metrics: Mapping[str, float]) -> str:
    names = ("eval/test/pass@1", "eval/ungraded/kl", "eval/test/truncated", "eval/test/length")
    ends = ("", "_low", "_high")
    return "\n".join(
        "{}  {:.3f}  [{:.3f}, {:.3f}]".format(name, *(metrics[name + end] for end in ends))
        for name in names
        if name in metrics
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default="runs/real-pair")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    print(run(options.workdir.resolve(), SETTINGS | {"steps": options.steps}))


if __name__ == "__main__":
    main()

"""This finds the evaluations that a path names, and reads their scores and their run's settings."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opd_jax import storage
from opd_jax.errors import UserError
from opd_jax.evaluation import folder as folders
from opd_jax.evaluation import scores, seeds
from opd_jax.evaluation.folder import HELD_OUT, SAMPLING


@dataclasses.dataclass(frozen=True)
class Source:
    scores: dict[str, scores.Score]
    # How its responses were sampled and judged.
    conditions: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class SavedEvaluation:
    folder: Path

    @functools.cached_property
    def workdir(self) -> Path | None:
        """It is None for a folder outside any `eval/`, such as the teacher's."""
        above = list(storage.absolute(self.folder).parents)[:2]
        return next((path.parent for path in above if path.name == "eval"), None)

    @property
    def task(self) -> str:
        path = storage.absolute(self.folder)
        return path.name if self.workdir and path.parent.name != "eval" else ""

    @functools.cached_property
    def run(self) -> dict[str, Any]:
        """Returns the config.json of the training run that it lies in, if there is one."""
        return storage.read_object(self.workdir / "config.json") if self.workdir else {}

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return seeds.flattened(self.run.get("config"))

    def setting(self, key: str) -> Any:
        return self._config.get(f"tasks.{self.task}.{key}", self._config.get(key))

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        record = folders.read_record(self.folder)
        found = {name: self._source(name, record) for name in record.get("sources", ())}
        if rows := storage.read_json_lines(folders.answers_path(self.folder, HELD_OUT)):
            found[HELD_OUT] = self._held_out(rows)
        return found

    def _source(self, name: str, record: dict[str, Any]) -> Source:
        path, described = folders.answers_path(self.folder, name), record["sources"][name]
        rows = storage.read_json_lines(path)
        if len(rows) != described["problems"] * described["samples"]:
            raise UserError(f"{path} is missing answers. Run its evaluation again.")
        longest = described["max_new_tokens"]
        if "seed" in rows[0]:  # A seed is the same game only in the same environment.
            rows = [row | {"problem": described["prompts_digest"]} for row in rows]
            longest = math.inf
        conditions = {key: described[key] for key in ("samples", *SAMPLING)}
        conditions["grader"] = record["grading"][name]["grader"]
        return Source(scores.of_problems(scores.by_problem(rows), longest), conditions)

    def _held_out(self, rows: Sequence[dict[str, Any]]) -> Source:
        """The rows come in the order of their prompts, each with the same number of samples."""
        alike = itertools.groupby(rows, lambda row: (row["problem"], row.get("answer")))
        samples = math.gcd(*(len(list(own)) for _, own in alike))
        whole = [{"kl_tokens": _kl_tokens(row), "truncated": False} | row for row in rows]
        conditions = {key: self.setting(f"rollout.{key}") for key in SAMPLING}
        found = scores.of_problems(
            [whole[first : first + samples] for first in range(0, len(whole), samples)],
            conditions["max_new_tokens"] or math.inf,
        )
        if "truncated" not in rows[0]:
            del found["truncated"]
        if not any(row["kl_tokens"] for row in whole):
            found.pop("kl", None)
        conditions["grader"] = next((row["grader"] for row in rows if "grader" in row), None)
        conditions |= {"samples": samples, "the KL's teacher": self.setting("teacher.model")}
        return Source(found, conditions)


def _kl_tokens(row: dict[str, Any]) -> int:
    """Stands in for a count that was not saved. It is exact where the vocabularies agree."""
    return 0 if row.get("kl") is None else len(row["response_ids"])


def is_evaluation(folder: Path) -> bool:
    """Says whether the folder holds a finished evaluation, of sources or of held-out prompts."""
    if record := folders.read_record(folder):
        return "metrics" in record
    return folders.answers_path(folder, HELD_OUT).exists()


def evaluations(path: Path) -> list[Path]:
    """Returns the folder if it holds an evaluation, or else a workdir's finished evaluations."""
    for name in (folders.RECORD, f"{HELD_OUT}.jsonl"):
        for file in (*path.glob(f"eval/*/*/{name}"), *path.glob(f"*/{name}")):
            if file.parent.parent.name != "eval":
                raise UserError(
                    f"{path} has several tasks. Name one's folder, such as {file.parent}"
                )
    if folders.is_unfinished(path):
        raise UserError(f"The evaluation in {path} is unfinished. Run its command again.")
    if found := [f for f in (path, *sorted(path.glob("eval/*"))) if is_evaluation(f)]:
        return found
    raise UserError(
        f"{path} holds no finished evaluation. Give a folder such as runs/NAME/eval/0, or the "
        "workdir that holds it."
    )

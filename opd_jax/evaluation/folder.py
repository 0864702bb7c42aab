"""An evaluation's folder holds its answers, saved as they come, and what they answer."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opd_jax import hosts, keeping, storage

_log = logging.getLogger(__name__)

RECORD = "evaluation.json"


def read_record(folder: Path) -> dict[str, Any]:
    """Returns nothing if the folder holds no evaluation of `eval.sources`."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) and "digest" in record else {}


def is_standalone(folder: Path) -> bool:
    """Says whether the `eval` command wrote it, and not a training run."""
    return "model" in read_record(folder)


def is_unfinished(folder: Path) -> bool:
    record = read_record(folder)
    return bool(record) and "metrics" not in record


def answers_path(folder: Path, source: str) -> Path:
    return folder / f"{source}.jsonl"


class AnswerFolder:
    """Keeps the answers that it finds if `record` has their digest, and otherwise starts afresh."""

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self._folder, self._record = folder, record
        # By source, and by the first row of each batch.
        self._passes: dict[str, dict[str, int]] = {}
        earlier = hosts.from_first(read_record, folder)
        if earlier.get("digest") != record["digest"]:
            sources = dict.fromkeys([*earlier.get("sources", ()), *record["sources"]])
            paths = [*(answers_path(folder, source) for source in sources), folder / RECORD]
            keeping.set_aside(paths, "another evaluation takes its place")
            self._write_record(record)
            return
        self._passes = earlier.get("decode_steps", {})
        # The same answers can be graded in several ways. The scores of each are kept.
        superseded = earlier.get("earlier_gradings", [])
        if "metrics" in earlier and earlier.get("grading") != record.get("grading"):
            superseded.append({key: earlier.get(key) for key in ("grading", "metrics")})
        if superseded:
            self._record = {**record, "earlier_gradings": superseded}
        if earlier.get("grading") != record.get("grading"):
            self._write_record(self._record)

    def resume(
        self, source: str, samples: int, batch_size: int, total: int
    ) -> list[dict[str, Any]]:
        """Returns the rows of whole batches, so that the rest is sampled as it would have been."""
        return hosts.from_first(self._whole_batches, source, samples, batch_size, total)

    def _whole_batches(
        self, source: str, samples: int, batch_size: int, total: int
    ) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for row in storage.read_json_lines(answers_path(self._folder, source))[: total * samples]:
            if (row.get("index"), row.get("sample")) != divmod(len(rows), samples):
                break
            rows.append(row)
        if len(rows) < total * samples:
            rows = rows[: len(rows) - len(rows) % (batch_size * samples)]
            self.replace(source, rows)
        return rows

    @property
    def decode_steps(self) -> float:
        """Counts the passes that all its answers took. It is NaN if some were saved without."""
        if not all("0" in self._passes.get(source, {}) for source in self._record["sources"]):
            return math.nan
        return sum(sum(by_batch.values()) for by_batch in self._passes.values())

    def append(
        self, source: str, rows: Sequence[Mapping[str, Any]], first: int, passes: int
    ) -> None:
        """Saves a batch that starts at the row `first`, and took so many passes to decode."""
        before = {row: n for row, n in self._passes.get(source, {}).items() if int(row) < first}
        self._passes[source] = before | {str(first): passes}
        self._write_record(self._record)
        storage.append(path := answers_path(self._folder, source), storage.json_lines(rows))
        keeping.note(path)

    def replace(self, source: str, rows: Sequence[Mapping[str, Any]]) -> None:
        keeping.write(answers_path(self._folder, source), storage.json_lines(rows))

    def finish(self, metrics: Mapping[str, float]) -> None:
        self._write_record({**self._record, "metrics": metrics})

    def _write_record(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(storage.strict({**record, "decode_steps": self._passes}), indent=2)
        keeping.write(self._folder / RECORD, text + "\n")


def named_folder(workdir: Path, record: Mapping[str, Any]) -> Path:
    model = re.sub(r"[^\w-]+", "_", Path(record["model"]).name)[:60]
    return workdir / "eval" / f"{model}-{record['digest'][:8]}"


@hosts.first_only
def make_way(workdir: Path) -> None:
    """Frees step 0 for a training run that starts where `eval` has run before."""
    first = workdir / "eval" / "0"
    if is_standalone(first):
        # Its metrics are in the folder too.
        keeping.remove(workdir / "metrics.jsonl")
        moved = named_folder(workdir, read_record(first))
        keeping.set_aside([moved], "the same evaluation takes its place")
        storage.move(first, moved)
        _log.info("The earlier evaluation in %s has moved to %s", first, moved)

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
# The source that the held-out prompts are.
HELD_OUT = "holdout"
# The settings of `rollout` that a source may have its own values of.
SAMPLING = ("temperature", "top_p", "top_k", "max_new_tokens")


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
    """It keeps the answers that it finds if `record` has their digest, or else starts afresh."""

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self._folder, self._record = folder, record
        # The passes that all its answers took, or NaN if some were saved without their count.
        self.decode_steps: float = 0
        self._was_finished = False
        earlier = hosts.from_first(read_record, folder)
        if earlier.get("digest") != record["digest"]:
            sources = dict.fromkeys([*earlier.get("sources", ()), *record["sources"]])
            paths = [*(answers_path(folder, source) for source in sources), folder / RECORD]
            keeping.set_aside(paths, "another evaluation takes its place")
            self._write_record(record)
            return
        passes = earlier.get("decode_steps")
        self.decode_steps = passes if isinstance(passes, int) else math.nan
        self._was_finished = "metrics" in earlier
        # The same answers can be graded in several ways. The scores of each are kept.
        superseded = earlier.get("earlier_gradings", [])
        if "metrics" in earlier and earlier.get("grading") != record.get("grading"):
            superseded.append({key: earlier.get(key) for key in ("grading", "metrics")})
        if superseded:
            self._record = {**record, "earlier_gradings": superseded}
        if earlier.get("grading") != record.get("grading"):
            self._write_record(self._record)

    def resume(
        self, source: str, samples: int, total: int, whole_batches: int = 0
    ) -> list[dict[str, Any]]:
        """Returns the saved rows, in any order. With `whole_batches`, the first such batches."""
        return hosts.from_first(self._saved, source, samples, total, whole_batches)

    def _saved(
        self, source: str, samples: int, total: int, whole_batches: int
    ) -> list[dict[str, Any]]:
        saved = storage.read_json_lines(answers_path(self._folder, source))
        by_place = {(row.get("index"), row.get("sample")): row for row in saved}
        places = [divmod(row, samples) for row in range(total * samples)]
        if whole_batches and (
            lacking := [n for n, place in enumerate(places) if place not in by_place]
        ):
            places = places[: lacking[0] - lacking[0] % (whole_batches * samples)]
        rows = [by_place[place] for place in places if place in by_place]
        if len(rows) < total * samples:
            self.replace(source, rows)
        return rows

    def append(self, rows: Mapping[str, Sequence[Mapping[str, Any]]], passes: int) -> None:
        """Saves new rows of each source, which took so many more passes to decode."""
        if self._was_finished and not any(rows.values()):
            return  # Only the held-out prompts are sampled again, and the count has them already.
        self.decode_steps += passes
        self._write_record(self._record)
        for source in filter(rows.get, rows):
            storage.append(
                path := answers_path(self._folder, source), storage.json_lines(rows[source])
            )
            keeping.note(path)

    def replace(self, source: str, rows: Sequence[Mapping[str, Any]]) -> None:
        keeping.write(answers_path(self._folder, source), storage.json_lines(rows))

    def finish(self, metrics: Mapping[str, float]) -> None:
        self._write_record({**self._record, "metrics": metrics})

    def _write_record(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(storage.strict({**record, "decode_steps": self.decode_steps}), indent=2)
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

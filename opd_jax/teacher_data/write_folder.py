"""The `write` command keeps every sample in its workdir, and what they are samples of."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from opd_jax import hosts, keeping, storage
from opd_jax.data.reading import json_rows
from opd_jax.errors import UserError
from opd_jax.workdir import migrations
from opd_jax.workdir.paths import ELSEWHERE, has_content

JsonRows = list[dict[str, Any]]
# The key of its revision among the inputs.
TEACHER = "the teacher's weights"


class WriteFolder:
    """A batch is a file of its own: a bucket cannot append, and memory need not hold them all."""

    def __init__(self, workdir: Path) -> None:
        self.kept, self.dropped = workdir / "responses.jsonl", workdir / "responses_dropped.jsonl"
        self._workdir, self._samples = workdir, workdir / "write"
        self._record_path = self._samples / "record.json"
        self.record, batches = hosts.from_first(self._look)
        self._batches = set(batches)

    def _look(self) -> tuple[dict[str, Any], list[str]]:
        with storage.explaining_access(self._workdir):
            batches = sorted(path.name for path in self._samples.glob("*.jsonl"))
            if not self._record_path.exists():
                for path in (self.kept, self.dropped, *(self._samples / name for name in batches)):
                    if has_content(path):
                        raise UserError(f"write did not make {path}, so it stays. {ELSEWHERE}")
                return {}, []
            # A start that failed before it sampled anything does not reserve the folder.
            if not batches and not has_content(self.kept):
                return {}, []
            text = self._record_path.read_bytes()
        try:
            record = json.loads(text)
            return record | {key: record[key] for key in ("inputs", "model", "date")}, batches
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._record_path} is damaged. {ELSEWHERE}") from error

    def require_same(self, inputs: Mapping[str, Any], teacher: str) -> None:
        """Refuses to mix the samples of two teachers, data sets or ways of sampling."""
        saved = dict(self.record.get("inputs", {}))
        if revision := saved.get(TEACHER):
            saved[TEACHER] = migrations.revision(revision, teacher)
        changes = [
            f"{key} differ"
            if " " in key
            else f"{key} was {before!r} and is now {inputs.get(key)!r}"
            for key, before in saved.items()
            if before != inputs.get(key)
        ]
        if changes:
            raise UserError(
                f"{self._workdir} holds other responses: {'; '.join(changes)}. "
                f"Undo the change to go on with them. {ELSEWHERE}"
            )

    def metrics_for(self, filters: Mapping[str, Any]) -> dict[str, float] | None:
        """Returns None unless the files are there, as these filters made them."""
        is_there = hosts.from_first(lambda: self.kept.exists() and self.dropped.exists())
        return (
            self.record["metrics"] if is_there and self.record.get("filters") == filters else None
        )

    def save_record(self, record: dict[str, Any]) -> None:
        self.record = record
        keeping.write(self._record_path, json.dumps(record, indent=2) + "\n")

    def saved_batches(self, samples: int) -> Iterator[JsonRows]:
        """Yields them up to the first that is missing or damaged. Sampling goes on from there."""
        first = 0
        while _batch_name(first) in self._batches:
            rows = hosts.from_first(_read_batch, self._samples / _batch_name(first))
            if not rows or len(rows) % samples:
                return
            yield rows
            first += len(rows) // samples

    def save_batch(self, first: int, rows: JsonRows) -> None:
        """`first` counts the problems of the batches before."""
        path = self._samples / _batch_name(first)
        keeping.set_aside([path], "sampling goes on from there")
        storage.write_whole(path, storage.json_lines(rows))


def _batch_name(first: int) -> str:
    return f"{first:09d}.jsonl"


def _read_batch(path: Path) -> JsonRows:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError:
        return []


def add_rows(file: IO[bytes], rows: Iterable[Mapping[str, Any]]) -> None:
    for row in rows:
        text = json_rows.unmistakable(json.dumps(row, ensure_ascii=False, default=str))
        file.write(text.encode() + b"\n")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Does what `keeping.write` does, for a file that may be larger than memory."""
    if hosts.index():
        with Path(os.devnull).open("wb") as nowhere:
            yield nowhere
        return
    with storage.drafting(path) as draft, draft.open("wb") as file:
        yield file
        file.flush()  # So that a full disk shows before the earlier file goes.
        os.fsync(file.fileno())
        keeping.remove(path)
    keeping.note(path)

"""A sample of the saved responses, read within a budget of bytes however large the files are."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opd_jax import storage
from opd_jax.reporting.runs import Track, is_number
from opd_jax.reporting.token_text import TokenText

STEPS = 4
BYTES_A_STEP = 16 * 2**20
# A file over the budget is read in this many places, since neighbouring rows share a prompt.
_PLACES = 8
_BLOCK = 2**18


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
    """Log-probabilities that were not saved are NaN."""

    step: int
    # The row's other fields.
    about: dict[str, Any]
    ids: list[int]
    tokens: list[str]
    student_T: np.ndarray
    teacher_T: np.ndarray
    trained_T: np.ndarray
    # With two vocabularies, a span's first token has both models' sums, and these are its others.
    joined_T: np.ndarray

    @functools.cached_property
    def gap_T(self) -> np.ndarray:
        """log p - log q, which is the negative of the token's reward."""
        return self.student_T - self.teacher_T

    @property
    def compared_T(self) -> np.ndarray:
        return self.trained_T & np.isfinite(self.gap_T)

    @property
    def mean_gap(self) -> float:
        gaps = self.gap_T[self.compared_T]
        return float(gaps.mean()) if len(gaps) else 0.0


@dataclasses.dataclass(frozen=True)
class Sample:
    by_step: dict[int, list[Response]]
    saved_steps: int
    # Of the files of the steps in `by_step`.
    is_partial: bool
    shows_ids: bool

    @property
    def responses(self) -> list[Response]:
        return [response for responses in self.by_step.values() for response in responses]


def sample(track: Track) -> Sample:
    """From the first saved step, the last, and others evenly between them."""
    names = {path.name for path in track.run.path.glob("rollouts/*.jsonl")}
    saved = [step for step in track.steps if f"{step}.jsonl" in names]
    places = np.linspace(0, len(saved) - 1, min(STEPS, len(saved))).round().astype(int)
    text, by_step, is_partial = TokenText(track.run), {}, False
    for step in (saved[place] for place in places):
        path = track.run.path / "rollouts" / f"{step}.jsonl"
        try:
            size = storage.size(path)
            lines = (
                path.read_bytes().splitlines() if size <= BYTES_A_STEP else [*_spread(path, size)]
            )
        except FileNotFoundError:  # The run has just resumed from an earlier step.
            continue
        is_partial |= size > BYTES_A_STEP
        if responses := [*filter(None, (_response(step, line, text) for line in lines))]:
            by_step[step] = responses
    return Sample(by_step, len(saved), is_partial, text.gave_ids)


def _spread(path: Path, size: int) -> Iterator[bytes]:
    """From each place, the whole lines that start in its share of the budget, and at least one."""
    share, done = BYTES_A_STEP // _PLACES // 2, 0
    for place in range(0, size, -(-size // _PLACES)):
        # One byte early, so that a line that starts just here is seen to be whole.
        start = max(place, done, 1) - 1
        content = storage.read_range(path, start, min(start + share, size))
        breaks = 2 if start else 1
        while content.count(b"\n") < breaks and (end := start + len(content)) < size:
            block = storage.read_range(path, end, min(end + _BLOCK, size))
            if not block or len(content) > BYTES_A_STEP:
                break
            content += block
        *lines, unfinished = content.split(b"\n")
        done = start + len(content) - len(unfinished)
        yield from lines[breaks - 1 :]


def _response(step: int, line: bytes, text: TokenText) -> Response | None:
    """None for a row that is empty or damaged."""
    try:
        row = json.loads(line)
        ids = [int(token_id) for token_id in row.pop("response_ids")]
        student_T, teacher_T = (
            np.array(row.pop(f"{model}_logprobs", None) or [None] * len(ids), np.float64)
            for model in ("student", "teacher")
        )
        trained_T = np.array(row.pop("loss_mask", None) or [1] * len(ids), bool)
        tokens = [str(token) for token in row.pop("tokens", None) or text(ids)]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    shapes = {student_T.shape, teacher_T.shape, trained_T.shape, (len(tokens),)}
    if not ids or shapes != {(len(ids),)}:
        return None
    joined_T = np.zeros(len(ids), bool)
    if spans := row.get("teacher_spans"):
        joined_T = _join_spans(set(spans), student_T, teacher_T, trained_T)
    about = {key: value for key, value in row.items() if isinstance(value, str) or is_number(value)}
    return Response(step, about, ids, tokens, student_T, teacher_T, trained_T, joined_T)


def _join_spans(
    starts: set[int], student_T: np.ndarray, teacher_T: np.ndarray, trained_T: np.ndarray
) -> np.ndarray:
    """The teacher's 0 inside a span is no probability. Changes both models' arrays in place."""
    joined_T, first = np.zeros(len(student_T), bool), None
    for position in range(len(student_T)):
        if position in starts:
            first = position
            continue
        teacher_T[position] = np.nan
        if first is not None and trained_T[position] == trained_T[first]:
            student_T[first] += student_T[position]
            joined_T[position] = True
        else:
            first = None
    return joined_T

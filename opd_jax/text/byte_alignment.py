"""Aligns two tokenizers by bytes, on the host: the teacher reads the text in its own tokens."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from opd_jax.text.vocabulary import NO_TOKEN, Piece, Speller, Vocabulary
from opd_jax.types import Alignment, Rows

# The teacher's positions for each of the student's. Every size in use costs a compilation.
_GROWTH = (1.25, 2.5, 5)


def teacher_caps(cap: int) -> list[int]:
    return [int(growth * cap) + 8 for growth in _GROWTH]


class ByteAligner:
    def __init__(
        self,
        student: Vocabulary,
        teacher_id_V: Sequence[int],
        stop_ids: Sequence[int],
        spell_as_student: Speller,
        spell_as_teacher: Speller,
    ) -> None:
        self._student, self._teacher_id_V = student, teacher_id_V
        # A stop token is an event and not text, if the teacher has a token for it.
        self._stop_ids = {i for i in stop_ids if teacher_id_V[i] != NO_TOKEN}
        self._spell_as_student, self._spell_as_teacher = spell_as_student, spell_as_teacher

    def __call__(self, given: Rows) -> Rows:
        cap, rows = given.ids_RT.shape[1], [ids for ids, _ in given.responses()]
        spelled = self._in_teacher_tokens(rows)
        caps, longest = teacher_caps(cap), max(map(len, spelled))
        teacher_cap = next((size for size in caps if size >= longest), caps[-1])
        aligned = [
            _align([piece.size for piece in self._token_by_token(row)], pieces, cap, teacher_cap)
            for row, pieces in zip(rows, spelled, strict=True)
        ]
        return given._replace(alignment=Alignment(*map(np.stack, zip(*aligned, strict=True))))  # type: ignore[arg-type]

    def _token_by_token(self, ids: Sequence[int]) -> list[Piece]:
        return [Piece(self._teacher_id_V[i], len(self._student[i] or b"")) for i in ids]

    def _in_teacher_tokens(self, rows: list[list[int]]) -> list[list[Piece]]:
        runs = [
            (row, is_stop, list(ids))
            for row, all_ids in enumerate(rows)
            for is_stop, ids in itertools.groupby(all_ids, self._stop_ids.__contains__)
        ]
        texts = [b"".join(self._student[i] or b"" for i in ids) for _, _, ids in runs]
        spelled: list[list[Piece]] = [[] for _ in rows]
        for (row, is_stop, ids), ours, theirs in zip(
            runs, self._spell_as_student(texts), self._spell_as_teacher(texts), strict=True
        ):
            sampled = self._token_by_token(ids)
            # Where both tokenizers split a text alike, an unusual split is the student's own doing,
            # and is scored as sampled, as it would be with one tokenizer.
            agree = [piece.size for piece in ours] == [piece.size for piece in theirs]
            as_sampled = is_stop or (agree and all(piece.id != NO_TOKEN for piece in sampled))
            spelled[row] += sampled if as_sampled else theirs
        return spelled


def _spans(sizes: list[int], pieces: list[Piece]) -> Iterator[tuple[range, range]]:
    """The student's and the teacher's positions, from one shared boundary to the next."""
    teacher_ends = {
        end: count for count, end in enumerate(itertools.accumulate(p.size for p in pieces), 1)
    }
    first = teacher_first = 0
    for count, end in enumerate(itertools.accumulate(sizes), 1):
        if end in teacher_ends:
            yield range(first, count), range(teacher_first, teacher_ends[end])
            first, teacher_first = count, teacher_ends[end]


def _align(
    sizes: list[int], pieces: list[Piece], cap: int, teacher_cap: int
) -> tuple[np.ndarray, ...]:
    ids_U, span_U = np.zeros(teacher_cap, np.int32), np.full(teacher_cap, cap, np.int32)
    span_T, position_T = np.arange(cap, dtype=np.int32), np.zeros(cap, np.int32)
    scored_T, written = np.zeros(cap, bool), 0
    for ours, theirs in _spans(sizes, pieces):
        ids = [pieces[index].id for index in theirs if pieces[index].id != NO_TOKEN]
        if written + len(ids) > teacher_cap:
            break
        own, other = slice(ours.start, ours.stop), slice(written, written + len(ids))
        ids_U[other], span_U[other] = ids, ours.start
        span_T[own], position_T[own] = ours.start, min(written, teacher_cap - 1)
        scored_T[own] = 0 < len(ids) == len(theirs)
        written += len(ids)
    return ids_U, span_U, span_T, position_T, scored_T

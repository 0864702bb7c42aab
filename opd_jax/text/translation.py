"""Tables from the student's tokens to the teacher's, for vocabularies that differ."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.text.vocabulary import NO_TOKEN, Speller, Vocabulary
from opd_jax.types import Alignment, Rows

# Room in a response for the extra tokens that the teacher needs to spell those that it lacks.
SPARE_POSITIONS = 64


class Translation(NamedTuple):
    # The teacher's token with the same text, or `NO_TOKEN`. Merged stop tokens all have its first.
    teacher_id_V: jax.Array
    is_token_W: jax.Array
    # In the teacher's ids.
    merged_stops_E: jax.Array | None
    # Each token in J teacher tokens, padded with `NO_TOKEN`. None if the host aligns the responses.
    spelling_VJ: jax.Array | None = None


def build(
    teacher_ids: Sequence[int],
    teacher: Vocabulary,
    merged_stops: tuple[Sequence[int], Sequence[int]] | None,
) -> Translation:
    """`merged_stops` has the student's ids and the teacher's."""
    teacher_id_V = np.array(teacher_ids, np.int32)
    if merged_stops:
        teacher_id_V[list(merged_stops[0])] = merged_stops[1][0]
    return Translation(
        teacher_id_V=jnp.asarray(teacher_id_V),
        is_token_W=jnp.asarray(np.array([token is not None for token in teacher])),
        merged_stops_E=jnp.array(merged_stops[1]) if merged_stops else None,
    )


def with_spelling(translation: Translation, student: Vocabulary, spell: Speller) -> Translation:
    teacher_id_V = np.asarray(translation.teacher_id_V)
    lacking = [i for i in np.flatnonzero(teacher_id_V == NO_TOKEN).tolist() if student[i]]
    spellings = spell([student[i] or b"" for i in lacking])
    spelling_VJ = np.full((len(student), max(map(len, spellings), default=1)), NO_TOKEN, np.int32)
    spelling_VJ[:, 0] = teacher_id_V
    for token_id, pieces in zip(lacking, spellings, strict=True):
        if all(piece.id != NO_TOKEN for piece in pieces):
            spelling_VJ[token_id, : len(pieces)] = [piece.id for piece in pieces]
    return translation._replace(spelling_VJ=jnp.asarray(spelling_VJ))


def aligned(rows: Rows, translation: Translation | None) -> Rows:
    """Aligns on the device, unless the host has: each of the student's tokens is then a span."""
    if translation is None or rows.alignment:
        return rows
    spelling_VJ = translation.spelling_VJ
    assert spelling_VJ is not None, "Different tokenizers align on the host."
    cap, longest = rows.ids_RT.shape[1], spelling_VJ.shape[1]
    positions_U = jnp.arange(min(cap * longest, cap + SPARE_POSITIONS))

    def one_row(ids_T: jax.Array, length: jax.Array) -> Alignment:
        counts_T = jnp.where(jnp.arange(cap) < length, (spelling_VJ[ids_T] >= 0).sum(-1), 0)
        ends_T = jnp.cumsum(counts_T)
        starts_T = ends_T - counts_T
        span_U = jnp.searchsorted(ends_T, positions_U, side="right")
        source_U = jnp.minimum(span_U, cap - 1)
        ids_U = spelling_VJ.at[ids_T[source_U], positions_U - starts_T[source_U]].get(mode="clip")
        return Alignment(
            teacher_ids_RU=jnp.where(span_U < cap, ids_U, 0),
            span_RU=span_U,
            span_RT=None,
            teacher_position_RT=jnp.minimum(starts_T, len(positions_U) - 1),
            scored_RT=(counts_T > 0) & (ends_T <= len(positions_U)),
        )

    return rows._replace(alignment=jax.vmap(one_row)(rows.ids_RT, rows.lengths_R))

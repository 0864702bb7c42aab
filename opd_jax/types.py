"""These are the arrays that pass between the phases of a step.

A suffix names an array's last axes, in order. Any axes before them are rows or positions.

    P prompts   G responses to a prompt   R rows of a batch   B packs, or slots
    S prompt or key positions   T response positions   C positions of a chunk, or probes
    M positions of any rows, on one axis   U response positions in the teacher's tokens
    V vocabulary   W the teacher's, where it differs   K support   E stop tokens
    D model width   L layers   O outputs of a projection   J any other short axis
    Q query heads   N key-value heads   H head width   X pages of a KV cache   Z shards of rows
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

# An array that is computed only if something asks for it, and is None otherwise.
IfNeeded = Any

# Prompts are padded to a multiple of this, so that similar data shares a compiled program.
_WIDTH_STEP = 8


def _padded(sequences: Sequence[Sequence[int]], count: int, width: int) -> tuple[Any, Any]:
    ids, lengths = np.zeros((count, width), np.int32), np.zeros(count, np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)], lengths[row] = sequence, len(sequence)
    return ids, lengths


class Prompts(NamedTuple):
    """Prompts are in one model's own template, and padded on the right."""

    ids_PS: jax.Array
    lengths_P: jax.Array

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], width: int, count: int = 0) -> "Prompts":
        """Pads them to `width` tokens or a few more, and adds empty ones up to `count`."""
        return cls(*_padded(prompts, count or len(prompts), width + -width % _WIDTH_STEP))


class PromptPair(NamedTuple):
    """The student and the teacher each see the same problems in their own way."""

    student: Prompts
    teacher: Prompts


class Alignment(NamedTuple):
    """This gives responses in the teacher's tokens, where those differ from the student's.

    A span is the shortest piece of text that is whole tokens for both models. It is named by the
    student's first position in it.
    """

    teacher_ids_RU: jax.Array
    # The span of each teacher token. Padding has T.
    span_RU: jax.Array
    # The span of each student token; None if each is sure to be its own.
    span_RT: IfNeeded
    # The teacher's first position in that span.
    teacher_position_RT: jax.Array
    # False where the teacher could not read the span.
    scored_RT: jax.Array

    @property
    def is_compared_RT(self) -> jax.Array:
        """Marks where both models predict from the same text: the starts of the scored spans."""
        if self.span_RT is None:
            return self.scored_RT
        return self.scored_RT & (self.span_RT == np.arange(self.span_RT.shape[-1]))

    def row(self, index: int) -> tuple[list[int], list[int]]:
        """Returns one response's teacher tokens and their spans, without padding."""
        real_U = self.span_RU[index] < self.scored_RT.shape[-1]
        return self.teacher_ids_RU[index][real_U].tolist(), self.span_RU[index][real_U].tolist()


class Rows(NamedTuple):
    """Each row is one response. Its length includes the stop token, and a row of padding has 0."""

    # Which prompt each row continues.
    prompt_R: jax.Array
    ids_RT: jax.Array
    lengths_R: jax.Array
    truncated_R: jax.Array
    # Both describe the student's distribution before top-p and top-k cut it. The log-probabilities
    # are as the loss sees them: at its temperature, with stop tokens merged if it merges them.
    # If the student did not sample the rows, it computes both when it learns from them.
    logprobs_RT: IfNeeded = None
    entropy_RT: IfNeeded = None
    alignment: Alignment | None = None
    # Further arrays by name, each [R] or [R, T, ...], such as "advantage". Carried rows have
    # "age": the steps since each token was sampled.
    extras: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def of(
        cls, responses: Sequence[Sequence[int]], group_size: int, cap: int, stop_ids: Sequence[int]
    ) -> "Rows":
        """Takes `group_size` responses for each prompt. One past `cap` is cut there, unstopped."""
        kept = [ids[:cap] for ids in responses]
        prompt_R: Any = np.arange(len(kept), dtype=np.int32) // group_size
        truncated_R: Any = np.array([not len(ids) or ids[-1] not in stop_ids for ids in kept], bool)
        ids_RT, lengths_R = _padded(kept, len(kept), cap)
        return cls(prompt_R, ids_RT, lengths_R, truncated_R)

    @property
    def is_real_RT(self) -> jax.Array:
        """Marks what is not padding. Lengths decide, since a pad id may also be the stop id."""
        return self.lengths_R[:, None] > np.arange(self.ids_RT.shape[1])

    @property
    def fresh_R(self) -> jax.Array:
        """Counts each row's last tokens, which this step's weights have written."""
        age_RT = self.extras.get("age")
        return self.lengths_R if age_RT is None else self.lengths_R - (age_RT > 0).sum(1)

    def with_extras(self, **extras: Any) -> "Rows":
        return self._replace(extras=self.extras | extras)

    def padded(self, count: int) -> "Rows":
        """Adds rows of padding up to `count`. The rows must be on the host."""
        spare = [(0, count - len(self.lengths_R))]
        return jax.tree.map(lambda x_R: np.pad(x_R, spare + [(0, 0)] * (x_R.ndim - 1)), self)

    def responses(self) -> list[tuple[list[int], bool]]:
        """Returns each row's ids and whether it is truncated. The rows must be on the host."""
        by_row = zip(self.ids_RT, self.lengths_R, self.truncated_R, strict=True)
        return [(ids_T[:length].tolist(), bool(truncated)) for ids_T, length, truncated in by_row]


class Batch(NamedTuple):
    """A source makes one for each step, and the student learns from it."""

    prompts: PromptPair
    rows: Rows


class Window(NamedTuple):
    """A key is seen only by the queries whose positions are within its reach."""

    positions_BS: jax.Array
    reach_BS: jax.Array


class Packed(NamedTuple):
    """Rows lie end to end in a pack on each of B shards, as one model reads them.

    The S positions hold prompts and responses. The C positions are the responses' alone, moved to
    the front, and each stands for the token that is predicted there.
    """

    ids_BS: jax.Array
    # Counted from the start of a token's own prompt.
    positions_BS: jax.Array
    # The last place in the pack that sees each token.
    last_BS: jax.Array
    # What is no padding, and what predicts a token of a response.
    is_real_BS: jax.Array
    is_response_BS: jax.Array
    # Each response position's row, which is R for padding, and its position in that response.
    row_BC: jax.Array
    position_BC: jax.Array
    # Where each row's response begins in its own pack, among the S positions and among the C.
    first_R: jax.Array
    first_response_R: jax.Array

    @property
    def used(self) -> jax.Array:
        """This is the number of response positions in the fullest pack."""
        return (self.row_BC < len(self.first_R)).sum(1).max()

    def take(self, x: jax.Array) -> jax.Array:
        """Takes [B, C, ...] from an array of [R] or [R, T, ...], with zeros in the padding."""
        places = (self.row_BC, self.position_BC)[: x.ndim]
        return x.at[places].get(mode="fill", fill_value=0)

    def place(self, row_BC: jax.Array, position_BC: jax.Array) -> jax.Array:
        """Returns where these positions of these rows are among the C, and C for padding."""
        start_BC = self.first_response_R.at[row_BC].get(
            mode="fill", fill_value=self.row_BC.shape[1]
        )
        return start_BC + position_BC

    def at(self, x_BS: jax.Array, row_BC: jax.Array, position_BC: jax.Array) -> jax.Array:
        """Takes from [B, S, ...] what predicts these positions of these rows' responses."""
        place_BC = self.first_R.at[row_BC].get(mode="clip") + position_BC
        return jax.vmap(lambda x_S, place_C: x_S.at[place_C].get(mode="clip"))(x_BS, place_BC)

    def responses(self, x_BS: jax.Array) -> jax.Array:
        return self.at(x_BS, self.row_BC, self.position_BC)


class DecodeCounts(NamedTuple):
    """The token loops count their own work. A pass runs the model once for every slot of a loop."""

    passes: Any = 0
    slot_passes: Any = 0
    kept_tokens: Any = 0
    # Those that a pass wrote beyond the first of a response.
    drafted_tokens: Any = 0

    def plus(self, other: "DecodeCounts") -> "DecodeCounts":
        return DecodeCounts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Sampled(NamedTuple):
    rows: Rows
    counts: DecodeCounts


class Summary(NamedTuple):
    """A few numbers stand for a model's distribution at a position, in the student's ids.

    Log-probabilities are normalised over all the tokens that the two models share.
    """

    support_ids_K: IfNeeded = None
    support_logprobs_K: IfNeeded = None
    in_support_K: IfNeeded = None
    sampled_logprob: IfNeeded = None
    tail_logprob: IfNeeded = None
    entropy: IfNeeded = None


class Targets(NamedTuple):
    """This is what the frozen models say of each position of a response."""

    # The teacher's.
    summary: Summary = Summary()
    # With an `Alignment`: each span's log-probability in the teacher's own tokens and vocabulary,
    # at the span's first position, and 0 at its others.
    span_logprob: IfNeeded = None
    # By "teacher" and "reference", for an objective that needs their logits beside the student's.
    hidden_D: dict[str, jax.Array] = {}  # noqa: RUF012

    @property
    def text_logprob(self) -> IfNeeded:
        """Returns what adds up to the teacher's log-probability of the response."""
        return self.summary.sampled_logprob if self.span_logprob is None else self.span_logprob

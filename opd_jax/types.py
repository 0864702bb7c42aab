"""The arrays that pass between the phases of a step.

A suffix names each axis:

    P prompts   G responses to a prompt   R rows (P * G)   B rows of a batch
    S prompt or key positions   T response positions   C positions of a chunk
    M positions of any rows, on one axis   U response positions in the teacher's tokens
    V vocabulary   W the teacher's, where it differs   K support   E stop tokens
    D model width   L layers   O outputs of a projection   J any other short axis
    Q query heads   N key-value heads   H head width
"""

from typing import Any, NamedTuple, cast

import jax
import numpy as np

# An array, or None where the run has no use for it.
IfNeeded = Any


class Prompts(NamedTuple):
    """Prompts in one model's own template, padded on the right."""

    ids_PS: jax.Array
    lengths_P: jax.Array


class PromptPair(NamedTuple):
    """The same problems, as the student sees them and as the teacher does."""

    student: Prompts
    teacher: Prompts


class Rollout(NamedTuple):
    """Responses. Lengths include the stop token; whatever follows is padding."""

    ids_PGT: jax.Array
    lengths_PG: jax.Array
    truncated_PG: jax.Array
    # Both describe the student's distribution before top-p and top-k cut it. The log-probabilities
    # are as the loss sees them: at its temperature, with stop tokens merged if it merges them.
    # Both are None where another wrote the responses, until the student has read them.
    logprobs_PGT: IfNeeded
    entropy_PGT: IfNeeded

    @property
    def advantages_PG(self) -> IfNeeded:
        return None

    def with_advantages(self, advantages_PG: IfNeeded) -> "Rollout":
        return self if advantages_PG is None else cast(Rollout, _Rewarded(*self, advantages_PG))


class _Rewarded(NamedTuple):
    """A `Rollout` with a sixth array. Callers unpack the sampler's into five."""

    ids_PGT: jax.Array
    lengths_PG: jax.Array
    truncated_PG: jax.Array
    logprobs_PGT: IfNeeded
    entropy_PGT: IfNeeded
    advantages_PG: jax.Array


class DecodeCounts(NamedTuple):
    """The token loops count their own work. A pass runs the model once for every slot of a loop."""

    passes: Any = 0
    slot_passes: Any = 0
    kept_tokens: Any = 0

    def plus(self, other: "DecodeCounts") -> "DecodeCounts":
        return DecodeCounts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Sampled(NamedTuple):
    rollout: Rollout
    counts: DecodeCounts


class Alignment(NamedTuple):
    """Responses in the teacher's tokens, where those differ. Leading axes are rows.

    A span is the shortest piece of text that is whole tokens for both models. It is named by the
    student's first position in it.
    """

    teacher_ids_U: jax.Array
    # The span of each teacher token. Padding has T.
    span_U: jax.Array
    # The span of each student token; None if each is sure to be its own.
    span_T: IfNeeded
    # The teacher's first position in that span.
    teacher_position_T: jax.Array
    # False where the teacher could not read the span.
    scored_T: jax.Array

    @property
    def is_compared_T(self) -> jax.Array:
        """Where both models predict from the same text: at the start of a span that was read."""
        if self.span_T is None:
            return self.scored_T
        return self.scored_T & (self.span_T == np.arange(self.span_T.shape[-1]))

    def row(self, *index: int) -> tuple[list[int], list[int]]:
        """One response's teacher tokens and their spans, without padding."""
        real_U = self.span_U[index] < self.scored_T.shape[-1]
        return self.teacher_ids_U[index][real_U].tolist(), self.span_U[index][real_U].tolist()


class Probed(NamedTuple):
    """A model's top K and its entropy, at a few positions of each row."""

    ids_CK: jax.Array
    logprobs_CK: jax.Array
    entropy_C: jax.Array


class Targets(NamedTuple):
    """The teacher's verdict at each response position, in the student's ids. Leading axes are rows.

    Log-probabilities are normalised over all the tokens that the two models share.
    """

    support_ids_TK: IfNeeded = None
    support_logprobs_TK: IfNeeded = None
    sampled_logprobs_T: IfNeeded = None
    in_support_TK: IfNeeded = None
    tail_logprobs_T: IfNeeded = None
    entropy_T: IfNeeded = None
    # With an `Alignment`: each span's log-probability in the teacher's own tokens and vocabulary,
    # at the span's first position, and 0 at its others.
    span_logprobs_T: IfNeeded = None
    # For an objective that needs the teacher's logits beside the student's.
    hidden_TD: IfNeeded = None
    anchor_hidden_TD: IfNeeded = None
    # For the signals.
    probed: Probed | None = None

    @property
    def text_logprobs_T(self) -> IfNeeded:
        """What adds up to the log-probability of the response."""
        return self.sampled_logprobs_T if self.span_logprobs_T is None else self.span_logprobs_T

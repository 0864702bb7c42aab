"""The arrays that pass between the phases of a step.

A suffix names each axis:

    P prompts   G responses to a prompt   R rows (P * G)   B rows of a batch
    S prompt or key positions   T response positions   C positions of a chunk
    V vocabulary   K support   D model width   L layers
    Q query heads   N key-value heads   H head width
"""

from typing import NamedTuple

import jax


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
    # Both describe the student's distribution before top-p and top-k cut it.
    logprobs_PGT: jax.Array
    entropy_PGT: jax.Array


class Targets(NamedTuple):
    """The teacher's verdict at each response position. Leading axes are rows."""

    support_ids_TK: jax.Array
    # Normalised over the whole vocabulary. -inf marks an entry that is no token.
    support_logprobs_TK: jax.Array
    sampled_logprobs_T: jax.Array

"""The objective on one micro-batch, from hidden states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.objectives import divergences
from opd_jax.ops import head
from opd_jax.types import Targets

# Positions of each response at which the trainer's log-probability is set against the sampler's.
# All of them would cost the pass over the student's whole head that `topk` exists to avoid.
_PROBES = 4


class Rows(NamedTuple):
    """Scored responses, as an update sees them."""

    prompt_B: jax.Array
    ids_BT: jax.Array
    lengths_B: jax.Array
    sampler_logprobs_BT: jax.Array
    loss_mask_BT: jax.Array
    targets: Targets


def token_losses(
    head_VD: jax.Array,
    hidden_BTD: jax.Array,
    targets: Targets,
    is_token_V: jax.Array,
    temperature: float,
) -> jax.Array:
    """`topk`: the reverse KL with both models renormalised on the teacher's K likeliest tokens."""
    head_VD = sharding.constrain(head_VD, "vocabulary", None)
    ids_BTK = targets.support_ids_TK
    return divergences.reverse_kl(
        student_logits=head.support_logits(head_VD, hidden_BTD, ids_BTK) / temperature,
        teacher_logits=targets.support_logprobs_TK,
        valid=is_token_V.at[ids_BTK].get(mode="fill", fill_value=False),
    )


def sampler_gap(
    student_head: head.Head, hidden_BTD: jax.Array, rows: Rows, temperature: float
) -> jax.Array:
    """The sum over rows of the mean absolute gap between the two log-probabilities."""
    probes_BC = (rows.lengths_B[:, None] - 1).clip(0) * jnp.arange(_PROBES) // (_PROBES - 1)
    at_probes = jax.vmap(lambda row, probes: row[probes])
    logprobs_BC = head.token_logprobs(
        student_head,
        at_probes(hidden_BTD, probes_BC),
        at_probes(rows.ids_BT, probes_BC),
        temperature=temperature,
    )
    gap_B = jnp.abs(logprobs_BC - at_probes(rows.sampler_logprobs_BT, probes_BC)).mean(-1)
    return jnp.where(rows.lengths_B > 0, gap_B, 0).sum()

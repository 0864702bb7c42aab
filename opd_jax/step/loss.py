"""The objective on one micro-batch, from hidden states."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.objectives import divergences, returns
from opd_jax.objectives.contract import Metrics
from opd_jax.ops import chunks, head
from opd_jax.ops.distribution import floored
from opd_jax.step import heads, probes
from opd_jax.step.fused import FusedLoss, Outcome, Positions
from opd_jax.types import Alignment, IfNeeded, Targets

# Positions of each response at which the trainer's log-probability is set against the sampler's.
# All of them would cost the pass over the student's whole head that `topk` exists to avoid.
GAP_POSITIONS = 4


class Rows(NamedTuple):
    """Scored responses, as an update sees them."""

    # None if row b continues prompt b.
    prompt_B: jax.Array | None
    ids_BT: jax.Array
    lengths_B: jax.Array
    sampler_logprobs_BT: IfNeeded
    loss_mask_BT: jax.Array
    targets: Targets
    alignment: Alignment | None = None
    advantages_B: IfNeeded = None
    is_anchored_BT: IfNeeded = None

    def cut(self, length: int) -> "Rows":
        """The first `length` positions, of rows without an alignment."""
        by_position = {name: x for name, x in self._asdict().items() if name.endswith("_BT")}
        by_position["targets"] = self.targets._replace(probed=None)
        rows = self._replace(**jax.tree.map(lambda x_BT: x_BT[:, :length], by_position))
        probed = jax.tree.map(lambda x: x[:, : probes.per_response(length)], self.targets.probed)
        return rows._replace(targets=rows.targets._replace(probed=probed))


class Sums(NamedTuple):
    """A micro-batch's part of the loss, and its metrics summed over `measured` positions."""

    loss: jax.Array
    metrics: Metrics
    measured: jax.Array
    signals: IfNeeded = None


def apply(
    fused: FusedLoss,
    head_sum_VD: jax.Ref | None,
    hidden_BTD: jax.Array,
    rows: Rows,
    weights_BT: jax.Array,
    settings: schema.Settings,
) -> tuple[Sums, Outcome]:
    """The outcome's arrays are [B, T, ...]. The head's own gradient is added into `head_sum_VD`."""
    position_BT, length_BT = jnp.broadcast_arrays(
        jnp.arange(weights_BT.shape[1]), rows.lengths_B[:, None]
    )
    targets = rows.targets._replace(probed=None)
    at = Positions(hidden_BTD, rows.ids_BT, weights_BT, targets, position_BT, length_BT)
    old_BT = jax.tree.map(floored, rows.sampler_logprobs_BT)
    at = at._replace(sampler_logprobs_M=old_BT, is_anchored_M=rows.is_anchored_BT)
    if rows.advantages_B is not None:
        at = at._replace(advantages_M=jnp.broadcast_to(rows.advantages_B[:, None], length_BT.shape))
    span_BT, measured_BT = rows.alignment and rows.alignment.span_T, rows.loss_mask_BT
    if span_BT is not None and fused.recipe.compares_tokens:
        at = at._replace(inside_span_M=span_BT != position_BT)
        measured_BT &= ~at.inside_span_M
    if "returns" in fused.recipe.needs or at.inside_span_M is not None:
        ours_BT = old_BT if span_BT is None else chunks.sum_into(old_BT, span_BT, old_BT.shape[1])
        log_ratios_BT = ours_BT - floored(rows.targets.text_logprobs_T)
        at = at._replace(
            returns_M=returns.returns_to_go(
                log_ratios_BT, rows.loss_mask_BT, settings.objective.gamma, span_BT
            )
        )

    limit = head.chunk_length(hidden_BTD)
    if fused.differentiates_all_rows(at) or fused.recipe.needs_both_heads:
        limit = head.update_chunk_length(fused.student_head, hidden_BTD)
    with head.summing_by_shard(head_sum_VD) as head_sums:
        outcome = chunks.map_positions(functools.partial(fused, head_sums), at, limit=limit)
    sums = Sums(
        loss=(weights_BT * outcome.losses_M).sum(),
        metrics=jax.tree.map(lambda x: jnp.where(measured_BT, x, 0).sum(), outcome.metrics_M),
        measured=measured_BT.sum(),
    )
    if (probed := rows.targets.probed) is not None:
        own = heads.shared_only(fused.student_head, fused.tables)
        response = rows.ids_BT, rows.lengths_B
        temperature = fused.student_temperature
        signals = probes.sums(
            own, hidden_BTD, *response, probed, rows.alignment, temperature, by_length=True
        )
        sums = sums._replace(signals=signals)
    return sums, outcome


def sampler_gap(
    student_head: head.Head, hidden_BTD: jax.Array, rows: Rows, temperature: float
) -> jax.Array:
    """Estimates the sum over tokens of the absolute gap between the two log-probabilities."""
    if rows.sampler_logprobs_BT is None:
        return jnp.float32(0)
    last_B1 = (rows.lengths_B[:, None] - 1).clip(0)
    positions_BC = last_B1 * jnp.arange(GAP_POSITIONS) // (GAP_POSITIONS - 1)
    logprobs_BC = head.token_logprobs(
        student_head,
        probes.at(hidden_BTD, positions_BC),
        probes.at(rows.ids_BT, positions_BC),
        temperature=temperature,
    )
    gap_B = jnp.abs(logprobs_BC - probes.at(rows.sampler_logprobs_BT, positions_BC)).mean(-1)
    return jnp.where(rows.lengths_B > 0, gap_B * rows.lengths_B, 0).sum()


# Kept for callers outside opd_jax. The step uses `apply`.


def with_gradients(
    fused: FusedLoss,
    head_sum_VD: jax.Ref,
    hidden_BTD: jax.Array,
    rows: Rows,
    weights_BT: jax.Array,
    settings: schema.Settings,
) -> tuple[Sums, jax.Array, jax.Array]:
    """Of `apply`: the sums, the teacher's log-probabilities, and the hidden states' gradient."""
    sums, outcome = apply(fused, head_sum_VD, hidden_BTD, rows, weights_BT, settings)
    return sums, outcome.teacher_logprobs_M, outcome.hidden_gradient_MD


def token_losses(
    head_VD: jax.Array,
    hidden_BTD: jax.Array,
    targets: Targets,
    is_token_V: jax.Array,
    temperature: float,
) -> jax.Array:
    """`topk` alone on `head.top_targets`, for callers that take the gradient themselves."""
    head_VD = sharding.constrain(head_VD, "vocabulary", None)
    ids_BTK = targets.support_ids_TK
    return divergences.reverse_kl(
        student_logits=head.support_logits(head_VD, hidden_BTD, ids_BTK) / temperature,
        teacher_logits=targets.support_logprobs_TK,
        valid=is_token_V.at[ids_BTK].get(mode="fill", fill_value=False),
    )

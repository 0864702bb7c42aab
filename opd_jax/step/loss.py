"""The objective and its gradient are computed a chunk of positions at a time, from hidden states.

Each position's weight in the loss is known beforehand, so a chunk's backward pass follows its
forward pass at once. No logits are kept, and none are computed twice.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.objectives import inputs, weighting
from opd_jax.objectives.contract import Metrics
from opd_jax.ops import chunks, head, linear
from opd_jax.ops.distribution import Distribution, floored
from opd_jax.step import score
from opd_jax.step.spec import StepSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import IfNeeded, Packed, Rows, Summary, Targets


class Positions(NamedTuple):
    """The loss reads this of a position. The arrays are [B, C, ...], or in a chunk [M, ...]."""

    hidden_D: jax.Array
    token: jax.Array
    weight: jax.Array
    targets: Targets
    position: jax.Array
    length: jax.Array
    # The rows' other extras.
    extras: inputs.Arrays
    # None if the student has yet to read the token.
    sampler_logprob: IfNeeded
    return_to_go: IfNeeded
    # Only with different tokenizers.
    is_inside_span: IfNeeded

    def by_drift(self, logprob: jax.Array) -> jax.Array:
        """Scales the gradient of the sampled token's log-probability, and leaves its value.

        So any objective's term on that token is weighted, and its sums over other tokens are not.
        """
        if "drift" not in self.extras:
            return logprob
        return logprob + (self.extras["drift"] - 1) * (logprob - jax.lax.stop_gradient(logprob))


class PositionLosses(NamedTuple):
    """This is what the loss gives for each of the `Positions`."""

    loss: jax.Array
    metrics: Metrics
    teacher_logprob: IfNeeded
    hidden_gradient_D: jax.Array
    # The student's log-probability and entropy, if it had not read the token before.
    reading: IfNeeded


class _Products(NamedTuple):
    """Hidden states are multiplied by all rows of the head, the support's, or the merged stops'."""

    all_MV: IfNeeded
    support_MK: IfNeeded
    stops_ME: IfNeeded


class _Target(NamedTuple):
    # Only if the objective needs both heads.
    distribution: Distribution | None
    summary: Summary
    # The teacher's own, for the logs, also where a reference model is mixed in.
    logprobs_M: IfNeeded
    metrics_M: Metrics
    reference: Distribution | None = None


@dataclasses.dataclass(frozen=True)
class Loss:
    spec: StepSpec
    tables: TokenTables
    student_head: head.Head
    # By name, in the student's ids.
    frozen_heads: dict[str, head.Head]

    def positions(
        self, hidden_BCD: jax.Array, rows: Rows, packed: Packed, targets: Targets
    ) -> Positions:
        objective, extras = self.spec.objective, jax.tree.map(packed.take, rows.extras)
        loss_mask_BC, length_BC = extras.pop("loss_mask"), packed.take(rows.lengths_R)
        old_RT = rows.extras.get("trainer_logprob", rows.logprobs_RT)
        old_BC = jax.tree.map(lambda x_RT: floored(packed.take(x_RT)), old_RT)
        span_BC = inside_BC = returns_BC = None
        if rows.alignment and rows.alignment.span_RT is not None:
            first_BC = packed.take(rows.alignment.span_RT)
            span_BC = packed.place(packed.row_BC, first_BC)
            inside_BC = first_BC != packed.position_BC if objective.compares_tokens else None
        if "returns" in objective.needs or inside_BC is not None:
            ours_BC = (
                old_BC if span_BC is None else chunks.sum_into(old_BC, span_BC, old_BC.shape[1])
            )
            returns_BC = weighting.returns_to_go(
                ours_BC - floored(targets.text_logprob),
                loss_mask_BC,
                objective.settings.gamma,
                continues_BT=packed.position_BC + 1 < length_BC,
                first_BT=span_BC,
            )
        return Positions(
            hidden_D=hidden_BCD,
            token=head.event_ids(self.student_head, packed.take(rows.ids_RT)),
            weight=extras.pop("share"),
            targets=targets,
            position=packed.position_BC,
            length=length_BC,
            extras=extras,
            sampler_logprob=old_BC,
            return_to_go=returns_BC,
            is_inside_span=inside_BC,
        )

    def chunk_length(self, at: Positions) -> int:
        """Returns the most positions on a device at once, or 0 for the usual number."""
        has_logits = self.differentiates_all_rows(at) or self.spec.objective.needs_both_heads
        return head.update_chunk_length(self.student_head) if has_logits else 0

    def of_chunk(self, head_sum_VD: jax.Ref | None, at: Positions) -> PositionLosses:
        """Adds the head's gradient of `sum(weight * loss)` into `head_sum_VD`."""
        objective = self.spec.objective
        weight_VD, hidden_MD = self.student_head.weight_VD, at.hidden_D
        products = _Products(
            linear.project(hidden_MD, weight_VD, jnp.float32),
            None,
            head.stop_products(self.student_head, hidden_MD),
        )
        target, reading_M = self._target(at, products), None
        support_MK = target.summary.support_ids_K
        if at.sampler_logprob is None and self.differentiates_all_rows(at):
            own = self._student(products, shared_only=False)
            reading_M = own.at_token(at.token), own.entropy()
        if "support" in objective.needs and not objective.needs_student_normaliser:
            gathered_MK = head.gathered_products(weight_VD, hidden_MD, support_MK)
            products = products._replace(support_MK=gathered_MK)
        if not self.differentiates_all_rows(at):
            # The compiler drops this product, unless the student's top-K has just read it.
            products = products._replace(all_MV=None)

        of_products: Any = functools.partial(self._losses, at, target)
        losses_M, backward, (metrics_M, student_M) = jax.vjp(of_products, products, has_aux=True)
        (cotangents,) = backward(at.weight)
        stops = self.student_head.stops
        stop_ids_ME = stops and jnp.broadcast_to(stops.ids_E, products.stops_ME.shape)
        counts_M = at.weight > 0
        gradient_MD = jnp.zeros(hidden_MD.shape, jnp.float32)
        for cotangent, ids in zip(cotangents, (None, support_MK, stop_ids_ME), strict=True):
            if cotangent is not None:
                # Weight 0 is not enough: padding may have given NaN.
                cotangent = jnp.where(counts_M[:, None], cotangent, 0)
                gradient_MD += head.backward(weight_VD, head_sum_VD, hidden_MD, cotangent, ids)
        nans_M = inputs.nan_where_any(
            student_M,
            at.sampler_logprob,
            target.summary.sampled_logprob,
            target.logprobs_M,
            target.reference and target.reference.normaliser_M,
        )
        losses_M, metrics_M = jax.tree.map(
            lambda x: jnp.where(counts_M, x + nans_M, 0), (losses_M, metrics_M | target.metrics_M)
        )
        gradient_MD = gradient_MD.astype(hidden_MD.dtype)
        return PositionLosses(losses_M, metrics_M, target.logprobs_M, gradient_MD, reading_M)

    def differentiates_all_rows(self, at: Positions) -> bool:
        return self.spec.objective.needs_student_normaliser or at.is_inside_span is not None

    def _student(self, products: _Products, shared_only: bool) -> Distribution:
        own = (
            score.shared_only(self.student_head, self.tables) if shared_only else self.student_head
        )
        ids_V, temperature = jnp.arange(len(own.is_token_V)), self.spec.student_temperature
        logits_MV = head.finish(own, products.all_MV, ids_V, products.stops_ME, temperature)
        return Distribution.of(jnp.where(own.is_token_V, logits_MV, -jnp.inf))

    def _target(self, at: Positions, products: _Products) -> _Target:
        objective, temperature = self.spec.objective, self.spec.teacher_temperature
        if not at.targets.hidden_D:
            return _Target(None, at.targets.summary, at.targets.text_logprob, {})
        frozen = {
            name: Distribution.of(head.logits(self.frozen_heads[name], hidden_MD, temperature))
            for name, hidden_MD in at.targets.hidden_D.items()
        }
        target, support, metrics_M = frozen["teacher"], None, Metrics()
        log_q_M, spans_M = target.at_token(at.token), at.targets.span_logprob
        if anchor := objective.anchor:
            target, metrics_M = anchor.target(
                target, frozen["reference"], at.sampler_logprob, log_q_M, at.extras
            )
        if "support" in objective.needs:
            support = inputs.choose_support(
                objective.settings,
                student_MV=self._student(products, shared_only=True).logits_MV,
                teacher_MV=target.logits_MV,
                tokens_M=at.token,
                is_compared_V=self.tables.is_compared_V,
            )
        summary = inputs.summarise(objective.needs, target, support, at.token)
        log_q_M = log_q_M if spans_M is None else spans_M
        return _Target(target, summary, log_q_M, metrics_M, frozen.get("reference"))

    def _losses(
        self, at: Positions, target: _Target, products: _Products
    ) -> tuple[jax.Array, tuple[Metrics, jax.Array]]:
        """Beside the metrics, it returns a number that is NaN where the student's logits are."""
        objective, returns = self.spec.objective, {}
        student = None if products.all_MV is None else self._student(products, shared_only=True)
        arrays = self._comparison(at, target, products, student) if objective.needs_teacher else {}
        if "position" in objective.needs:
            arrays |= {"position": at.position, "length": at.length}
        weights_M = at.extras.get("weight")
        arrays |= inputs.of_response(
            objective.needs,
            at.extras.get("reward"),
            jnp.ones_like(at.weight) if weights_M is None else weights_M,
        )
        if student:
            own = self._student(products, shared_only=False) if self.tables.translation else student
            logprobs_M = at.by_drift(floored(own.at_token(at.token)))
            # With one update, the weights have not moved since the rollout.
            old_M = at.sampler_logprob if self.spec.updates > 1 else None
            arrays |= inputs.of_student(
                objective.needs, logprobs_M, old_M, at.extras.get("advantage")
            )
            if (returns_M := at.return_to_go) is not None:
                if old_M is None:
                    # The trainer rounds as the teacher's scoring does, and the sampler otherwise.
                    # In bfloat16 that would leave a gradient between equal models.
                    returns_M = returns_M - at.sampler_logprob + logprobs_M
                returns = inputs.of_returns(logprobs_M, old_M, returns_M)

        losses_M, metrics_M = objective.alone(
            arrays | (returns if "returns" in objective.needs else {})
        )
        if at.is_inside_span is not None:
            losses_M = jnp.where(at.is_inside_span, objective.on_likelihood(returns)[0], losses_M)
        losses_M, metrics_M = objective.weighted(losses_M, metrics_M, arrays, weights_M)
        if (ratio_M := at.extras.get("importance")) is not None:
            kept_M = weighting.importance(ratio_M, objective.settings)
            losses_M *= kept_M
            metrics_M |= {"importance": kept_M, "importance_outside": 1.0 * (kept_M != ratio_M)}
        return losses_M, (metrics_M, logprobs_M if student else products.support_MK.sum(-1))

    def _comparison(
        self, at: Positions, target: _Target, products: _Products, student: Distribution | None
    ) -> inputs.Arrays:
        needs, theirs = self.spec.objective.needs, target.summary
        if products.support_MK is not None:
            logits_MK = head.finish(
                self.student_head,
                products.support_MK,
                theirs.support_ids_K,
                products.stops_ME,
                self.spec.student_temperature,
            )
            ours = Summary(support_logprobs_K=logits_MK)
        else:
            assert student
            support = inputs.Support(theirs.support_ids_K, theirs.in_support_K)
            ours = inputs.summarise(
                needs, student, support if "support" in needs else None, at.token
            )

        arrays = inputs.from_summaries(needs, ours, theirs)
        if "sampled" in needs:
            arrays |= inputs.of_sampled(ours, theirs, at.token, self.tables.is_compared_V)
            arrays["log_p_sampled"] = at.by_drift(arrays["log_p_sampled"])
        if "vocabulary" in needs:
            assert student and target.distribution
            arrays |= inputs.of_vocabulary(
                student, target.distribution, len(self.tables.is_token_V)
            )
        if target.reference:
            arrays |= inputs.of_reference(arrays, target.reference, self.tables.is_compared_V)
        return arrays

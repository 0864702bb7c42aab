"""An objective and its gradient on a chunk of positions, straight from hidden states.

Each position's weight in the loss is known beforehand, so a chunk's backward pass follows its
forward pass at once. No logits are kept, and none are computed twice.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.objectives import anchor, builtin, inputs, supports
from opd_jax.objectives.contract import Metrics
from opd_jax.objectives.recipe import Recipe
from opd_jax.ops import head, linear
from opd_jax.ops.distribution import Distribution, floored
from opd_jax.step import heads
from opd_jax.text.masks import TokenTables
from opd_jax.types import IfNeeded, Targets

# Inside a span the teacher has no next-token distribution, only the span's likelihood.
_INSIDE_SPANS = Recipe(builtin.sampled, schema.Objective(name="sampled"))


class Positions(NamedTuple):
    hidden_MD: jax.Array
    ids_M: jax.Array
    weights_M: jax.Array
    targets: Targets
    position_M: jax.Array
    length_M: jax.Array
    returns_M: IfNeeded = None
    # The tokens' log-probabilities at the rollout. None if the student has yet to read them.
    sampler_logprobs_M: IfNeeded = None
    # Only with different tokenizers.
    inside_span_M: IfNeeded = None
    advantages_M: IfNeeded = None
    is_anchored_M: IfNeeded = None


class Outcome(NamedTuple):
    losses_M: jax.Array
    metrics_M: Metrics
    teacher_logprobs_M: IfNeeded
    hidden_gradient_MD: jax.Array
    # The student's log-probabilities and entropies, if it had not read the tokens before.
    reading_M: IfNeeded = None


class _Products(NamedTuple):
    """Hidden states times all rows of the student's head, the support's, and the merged stops'."""

    all_MV: IfNeeded
    support_MK: IfNeeded
    stops_ME: IfNeeded


class _Teaching(NamedTuple):
    # The target, if it is here in whole, and its summary. With an anchor, that is the mixture.
    distribution: Distribution | None
    targets: Targets
    # The teacher's own, for the logs.
    logprobs_M: IfNeeded
    metrics_M: Metrics


@dataclasses.dataclass(frozen=True)
class FusedLoss:
    recipe: Recipe
    tables: TokenTables
    student_head: head.Head
    student_temperature: float
    # In the student's ids. Only for an objective that needs both heads.
    teacher_head: head.Head | None
    teacher_temperature: float
    # Whether the weights can have moved since the rollout: it has several updates.
    is_off_policy: bool = False
    anchor_head: head.Head | None = None

    def differentiates_all_rows(self, at: Positions) -> bool:
        return self.recipe.needs_student_normaliser or at.inside_span_M is not None

    def __call__(self, head_sum_VD: jax.Ref | None, at: Positions) -> Outcome:
        """Adds the head's gradient of `sum(weights * losses)` into `head_sum_VD`."""
        weight_VD, hidden_MD = self.student_head.weight_VD, at.hidden_MD
        at = at._replace(ids_M=head.event_ids(self.student_head, at.ids_M))
        products = _Products(
            linear.project(hidden_MD, weight_VD, jnp.float32),
            None,
            head.stop_products(self.student_head, hidden_MD),
        )
        teacher, targets, teacher_logprobs_M, anchor_metrics_M = self._teacher(at, products)
        reading_M = None
        if at.sampler_logprobs_M is None and self.differentiates_all_rows(at):
            own = self._student(products, shared_only=False)
            reading_M = own.at_token(at.ids_M), own.entropy()
        if "support" in self.recipe.needs and not self.recipe.needs_student_normaliser:
            support_MK = head.gathered_products(weight_VD, hidden_MD, targets.support_ids_TK)
            products = products._replace(support_MK=support_MK)
        if not self.differentiates_all_rows(at):
            # The compiler drops this product, unless the student's top-K has just read it.
            products = products._replace(all_MV=None)

        losses_M, backward, beside = jax.vjp(
            lambda products: self._losses(products, at, teacher, targets), products, has_aux=True
        )
        metrics_M, student_M = beside
        (cotangents,) = backward(at.weights_M)
        stops = self.student_head.stops
        stop_ids_ME = stops and jnp.broadcast_to(stops.ids_E, products.stops_ME.shape)
        counts_M = at.weights_M > 0
        gradient_MD = jnp.zeros(hidden_MD.shape, jnp.float32)
        for cotangent, ids in zip(
            cotangents, (None, targets.support_ids_TK, stop_ids_ME), strict=True
        ):
            if cotangent is not None:
                # Weight 0 is not enough: padding may have given NaN.
                cotangent = jnp.where(counts_M[:, None], cotangent, 0)
                gradient_MD += head.backward(weight_VD, head_sum_VD, hidden_MD, cotangent, ids)
        nans_M = inputs.nan_where_any(
            student_M, at.sampler_logprobs_M, targets.sampled_logprobs_T, teacher_logprobs_M
        )
        losses_M, metrics_M = jax.tree.map(
            lambda x: jnp.where(counts_M, x + nans_M, 0), (losses_M, metrics_M | anchor_metrics_M)
        )
        gradient_MD = gradient_MD.astype(hidden_MD.dtype)
        return Outcome(losses_M, metrics_M, teacher_logprobs_M, gradient_MD, reading_M)

    def _student(self, products: _Products, shared_only: bool) -> Distribution:
        own = (
            heads.shared_only(self.student_head, self.tables) if shared_only else self.student_head
        )
        ids_V = jnp.arange(len(own.is_token_V))
        logits_MV = head.finish(
            own, products.all_MV, ids_V, products.stops_ME, self.student_temperature
        )
        return Distribution.of(jnp.where(own.is_token_V, logits_MV, -jnp.inf))

    def _teacher(self, at: Positions, products: _Products) -> _Teaching:
        if self.teacher_head is None:
            return _Teaching(None, at.targets, at.targets.text_logprobs_T, {})
        logits_MV = head.logits(self.teacher_head, at.targets.hidden_TD, self.teacher_temperature)
        teacher, support, metrics_M = Distribution.of(logits_MV), None, {}
        log_q_M, spans_M = teacher.at_token(at.ids_M), at.targets.span_logprobs_T
        if self.anchor_head:
            weight_M = at.is_anchored_M * anchor.weight(
                log_p=at.sampler_logprobs_M,
                log_q=log_q_M,
                temperature=self.recipe.settings.anchor_temperature,
            )
            base_MV = head.logits(
                self.anchor_head, at.targets.anchor_hidden_TD, self.teacher_temperature
            )
            teacher = anchor.mixture(teacher, Distribution.of(base_MV), weight_M)
            metrics_M = {"anchor_weight": weight_M}
        if "support" in self.recipe.needs:
            support = supports.choose(
                self.recipe.settings,
                student_MV=self._student(products, shared_only=True).logits_MV,
                teacher_MV=teacher.logits_MV,
                tokens_M=at.ids_M,
                is_compared_V=self.tables.is_compared_V,
            )
        targets = inputs.summarise(self.recipe.needs, teacher, support, at.ids_M)
        return _Teaching(teacher, targets, log_q_M if spans_M is None else spans_M, metrics_M)

    def _losses(
        self, products: _Products, at: Positions, teacher: Distribution | None, targets: Targets
    ) -> tuple[jax.Array, tuple[Metrics, jax.Array]]:
        """Beside the metrics, it returns a number that is NaN where the student's logits are."""
        needs, returns = self.recipe.needs, {}
        student = None if products.all_MV is None else self._student(products, shared_only=True)
        arrays: inputs.Arrays = {}
        if self.recipe.needs_teacher:
            arrays = self._comparison(products, at, student, teacher, targets)
        if "position" in needs:
            arrays |= {"position": at.position_M, "length": at.length_M}
        if student:
            own = self._student(products, shared_only=False) if self.tables.translation else student
            logprobs_M = floored(own.at_token(at.ids_M))
            old_M = at.sampler_logprobs_M if self.is_off_policy else None
            arrays |= inputs.of_student(needs, logprobs_M, old_M, at.advantages_M)
            returns = {} if at.returns_M is None else self._returns(logprobs_M, at)

        losses_M, metrics_M = self.recipe.alone(arrays | returns if "returns" in needs else arrays)
        if at.inside_span_M is not None:
            losses_M = jnp.where(at.inside_span_M, _INSIDE_SPANS(returns)[0], losses_M)
        losses_M, metrics_M = self.recipe.weighted(losses_M, metrics_M, arrays)
        return losses_M, (metrics_M, logprobs_M if student else products.support_MK.sum(-1))

    def _comparison(
        self,
        products: _Products,
        at: Positions,
        student: Distribution | None,
        teacher: Distribution | None,
        targets: Targets,
    ) -> inputs.Arrays:
        needs, is_compared_V = self.recipe.needs, self.tables.is_compared_V
        if products.support_MK is not None:
            summary = Targets(
                support_logprobs_TK=head.finish(
                    self.student_head,
                    products.support_MK,
                    targets.support_ids_TK,
                    products.stops_ME,
                    self.student_temperature,
                )
            )
        else:
            assert student
            support = supports.Support(targets.support_ids_TK, targets.in_support_TK)
            summary = inputs.summarise(
                needs, student, support if "support" in needs else None, at.ids_M
            )

        arrays = inputs.from_summaries(needs, summary, targets)
        if "sampled" in needs:
            arrays |= inputs.of_sampled(summary, targets, at.ids_M, is_compared_V)
        if "vocabulary" in needs:
            assert student and teacher
            arrays |= inputs.of_vocabulary(student, teacher, len(is_compared_V))
        return arrays

    def _returns(self, logprobs_M: jax.Array, at: Positions) -> inputs.Arrays:
        if self.is_off_policy:
            return inputs.of_returns(logprobs_M, at.sampler_logprobs_M, at.returns_M)
        # The trainer rounds as the teacher's scoring does, and the sampler otherwise. In bfloat16
        # that would leave a gradient between equal models.
        return inputs.of_returns(
            logprobs_M, None, at.returns_M - at.sampler_logprobs_M + logprobs_M
        )

"""One update's gradients, summed in place over its micro-batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import lora, weights
from opd_jax.models.decoder import Decoder, KeysValues, Prefix
from opd_jax.objectives import recipe
from opd_jax.step import buckets, fused, heads, loss, microbatches, score
from opd_jax.text.masks import TokenTables
from opd_jax.types import IfNeeded, Prompts


class Totals(NamedTuple):
    sums: loss.Sums
    # Summed over the tokens.
    sampler_gap: jax.Array
    # Of prompts and responses that the student computed, padding included.
    positions: jax.Array
    teacher_logprobs_RT: IfNeeded
    # As in `fused.Outcome`.
    reading_RT: IfNeeded = None

    def joined(self, rows: int) -> "Totals":
        """From a stack of micro-batches, whose first `rows` rows are not padding."""
        summed = jax.tree.map(jnp.sum, (self.sums, self.sampler_gap, self.positions))
        by_row = self.teacher_logprobs_RT, self.reading_RT
        return Totals(*summed, *jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:rows], by_row))


# Takes a micro-batch's rows and their positions' weights.
AddMicrobatch = Callable[[loss.Rows, jax.Array], Totals]
# Calls it for every micro-batch, and joins the results.
OverRows = Callable[[AddMicrobatch], Totals]


class Gradients:
    """Backward passes add into its arrays, so the gradients never exist twice."""

    def __init__(
        self, student: Decoder, tables: TokenTables, settings: schema.Settings, dtype: jnp.dtype
    ) -> None:
        self._tables, self._settings, self._dtype = tables, settings, dtype
        self._student, trained = student, lora.trainable(student)
        # As a plain list, since Flax gives a parameter that holds a mutable array rules of its own.
        self._leaves, self._structure = jax.tree.flatten(trained)
        self._head = heads.of_student(student, tables, dtype)
        zeros = jax.tree.leaves(_like_weights(optax.tree.zeros_like(trained)))
        self._sums = [jax.new_ref(zero) for zero in zeros]
        self._head_sum_VD = self._sums[_head_index(student)] if trained is student else None

    def total(self) -> lora.Trainable:
        return _like_weights(jax.tree.unflatten(self._structure, map(jax.freeze, self._sums)))

    def _model(self, leaves: list[jax.Array]) -> Decoder:
        return lora.with_trainable(self._student, jax.tree.unflatten(self._structure, leaves))

    def add(
        self,
        prompts: Prompts,
        rows: loss.Rows,
        weights_RT: jax.Array,
        scorer: score.Scorer | None,
        microbatch_tokens: int,
    ) -> Totals:
        """Adds the gradient of these rows' weighted losses. A `scorer` is for unscored rows."""
        whole, cap = (rows, weights_RT), weights_RT.shape[1]
        prompt = max(prompts.ids_PS.shape[1], scorer.prompt_cap if scorer else 0)
        cuts = buckets.lengths(self._settings, cap)

        def over_rows(add: AddMicrobatch) -> Totals:
            def add_cut(batch: tuple[loss.Rows, jax.Array], length: int) -> Totals:
                return add(batch[0].cut(length), batch[1][:, :length])

            # Rows with prompts of their own have to stay in their prompts' order.
            if len(cuts) == 1 or rows.alignment or rows.prompt_B is None:
                batches = microbatches.split(whole, cap, microbatch_tokens)
                return jax.lax.map(lambda batch: add(*batch), batches).joined(len(weights_RT))
            return buckets.run(add_cut, whole, rows.lengths_B, cuts, microbatch_tokens, prompt)

        return self.with_prompts(prompts, scorer, over_rows)

    def with_prompts(
        self, prompts: Prompts, scorer: score.Scorer | None, over_rows: OverRows
    ) -> Totals:
        """Adds the gradient of the micro-batches that `over_rows` chooses.

        The prompts run forward once, before them, and backward once, after them, with the sum of
        what every response asks of their keys and values.
        """
        settings, dtype = self._settings, self._dtype
        remat, temperature = settings.train.remat, settings.student_temperature

        def read_prompts(leaves: list[jax.Array]) -> tuple[KeysValues, Prefix]:
            prefix = self._model(leaves).read_prompts(prompts, dtype, remat)
            # In float32, so that the sum of their cotangents is too.
            return optax.tree.cast(prefix.cache_LP, jnp.float32), prefix

        cache_LP, prompts_backward, prefix = jax.vjp(read_prompts, self._leaves, has_aux=True)
        cache_sums = jax.tree.map(jax.new_ref, optax.tree.zeros_like(cache_LP))
        chosen = recipe.from_settings(settings.objective)
        objective = fused.FusedLoss(
            chosen,
            self._tables,
            self._head,
            temperature,
            scorer.head if scorer and chosen.needs_both_heads else None,
            settings.teacher_temperature,
            is_off_policy=settings.train.updates_per_rollout > 1,
            anchor_head=scorer.anchor_head if scorer else None,
        )

        def add_microbatch(rows: loss.Rows, weights_BT: jax.Array) -> Totals:
            if scorer:
                probed_B = rows.lengths_B if settings.log.signals else None
                targets = scorer(rows.prompt_B, rows.ids_BT, rows.alignment, probed_B)
                # The teacher finishes before the student starts, so that they share their memory.
                rows = jax.lax.optimization_barrier(rows._replace(targets=targets))

            def read_responses(leaves: list[jax.Array], cache_LP: KeysValues) -> jax.Array:
                return self._model(leaves).read_responses(
                    prefix._replace(cache_LP=cache_LP), rows.prompt_B, rows.ids_BT, dtype, remat
                )

            hidden_BTD, backward = jax.vjp(read_responses, self._leaves, cache_LP)
            sums, outcome = loss.apply(
                objective, self._head_sum_VD, hidden_BTD, rows, weights_BT, settings
            )
            _add_into(backward, outcome.hidden_gradient_MD, self._sums, cache_sums)
            gap = loss.sampler_gap(self._head, hidden_BTD, rows, temperature)
            positions = jnp.int32(rows.ids_BT.size)
            return Totals(sums, gap, positions, outcome.teacher_logprobs_M, outcome.reading_M)

        totals = over_rows(add_microbatch)
        _add_into(prompts_backward, jax.tree.map(jax.freeze, cache_sums), self._sums)
        _, prompt_rows, _, prompt_length, _ = cache_LP.keys.shape
        return totals._replace(positions=totals.positions + prompt_rows * prompt_length)


def _add_into(backward: Any, cotangent: Any, *sums: Any) -> None:
    backward.with_refs(*sums)(cotangent)


def _head_index(model: Decoder) -> int:
    """Where the head's weight is among the model's leaves."""
    (weight,) = jax.tree.leaves(model.lm_head or model.embed_tokens)
    return next(index for index, leaf in enumerate(jax.tree.leaves(model)) if leaf is weight)


def _like_weights(gradients: lora.Trainable) -> lora.Trainable:
    return weights.map_with_axes(lambda array, axes: sharding.constrain(array, *axes), gradients)

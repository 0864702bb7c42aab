"""All of a rollout's updates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import weights
from opd_jax.models.decoder import Decoder, KeysValues, Prefix
from opd_jax.objectives import recipe, reductions
from opd_jax.step import fused, heads, loss, microbatches, optimizer, score
from opd_jax.step.optimizer import TrainState
from opd_jax.text.masks import TokenTables
from opd_jax.types import Alignment, IfNeeded, Prompts, Rollout, Targets


class UpdateReport(NamedTuple):
    """One entry for each update."""

    loss: jax.Array
    grad_norm: jax.Array
    tokens: jax.Array
    applied: jax.Array
    sampler_gap: jax.Array
    # The objective's own metrics, summed over `measured` positions.
    metric_sums: IfNeeded = None
    measured: IfNeeded = None
    # Of the update's rows. An objective that needs both heads has them no earlier.
    teacher_logprobs_RT: IfNeeded = None


class Unscored(NamedTuple):
    """In place of `Targets`: each micro-batch is scored as it comes.

    An objective that needs both heads needs the teacher's hidden states, which for a whole rollout
    can be as large as the teacher.
    """

    teacher: Decoder
    prompts: Prompts


@jax.named_scope("update")
def update(
    state: TrainState,
    prompts: Prompts,
    rollout: Rollout,
    loss_mask_PGT: jax.Array,
    targets: Targets | Unscored,
    tables: TokenTables,
    rate: jax.Array,
    settings: schema.Settings,
    dtype: jnp.dtype,
    alignment: Alignment | None = None,
) -> tuple[TrainState, UpdateReport]:
    """Update u takes the u-th of `train.updates_per_rollout` equal runs of rows, in order."""
    updates = settings.train.updates_per_rollout
    prompt_count, group = rollout.lengths_PG.shape
    # Each update reads only the prompts that its rows continue.
    prompt_of_row = (np.arange(prompt_count * group) // group).reshape(updates, -1)
    local_prompt = prompt_of_row - prompt_of_row[:, :1]
    needed = np.minimum(prompt_of_row[:, :1] + np.arange(local_prompt.max() + 1), prompt_count - 1)
    unscored, scored = (targets, Targets()) if isinstance(targets, Unscored) else (None, targets)
    prompts_by_update = jax.tree.map(
        lambda x_P: x_P[needed], (prompts, unscored and unscored.prompts)
    )
    by_response = (rollout.ids_PGT, rollout.lengths_PG, rollout.logprobs_PGT, loss_mask_PGT)
    rows_by_update = loss.Rows(
        jnp.asarray(local_prompt, jnp.int32),
        *jax.tree.map(
            lambda x_PG: sharding.constrain(
                x_PG.reshape(updates, -1, *x_PG.shape[2:]), None, "rows"
            ),
            (*by_response, scored, alignment),
        ),
    )

    def update_once(
        state: TrainState, batch: tuple[tuple[Prompts, Prompts], loss.Rows]
    ) -> tuple[TrainState, UpdateReport]:
        (prompts, teacher_prompts), rows = batch
        scorer = None
        if unscored:
            scorer = score.Scorer(unscored.teacher, teacher_prompts, tables, settings, dtype)
        gradients, sums, gap, teacher_logprobs_RT = _gradients(
            state.student, prompts, rows, scorer, tables, settings, dtype
        )
        norm, tokens = optax.tree.norm(gradients), rows.loss_mask_BT.sum()
        usable = (tokens > 0) & jnp.isfinite(sums.loss) & jnp.isfinite(norm)
        state = optimizer.apply_gradients(
            state, gradients, norm=norm, usable=usable, rate=rate, settings=settings.optimizer
        )
        return state, UpdateReport(
            sums.loss, norm, tokens, usable, gap, sums.metrics, sums.measured, teacher_logprobs_RT
        )

    return jax.lax.scan(update_once, state, (prompts_by_update, rows_by_update))


def _gradients(
    student: Decoder,
    prompts: Prompts,
    rows: loss.Rows,
    scorer: score.Scorer | None,
    tables: TokenTables,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[Decoder, loss.Sums, jax.Array, jax.Array]:
    """One update's gradients, sums, sampler gap and teacher's log-probabilities.

    The prompts run forward once, before the micro-batches, and backward once, after them, with the
    sum of what every response asks of their keys and values.
    """
    remat, temperature = settings.train.remat, settings.student_temperature

    # As a plain list, since Flax gives a parameter that holds a mutable array rules of its own.
    leaves, structure = jax.tree.flatten(student)

    def read_prompts(leaves: list[jax.Array]) -> tuple[KeysValues, Prefix]:
        prefix = jax.tree.unflatten(structure, leaves).read_prompts(prompts, dtype, remat)
        # In float32, so that the sum of their cotangents is too.
        return optax.tree.cast(prefix.cache_LP, jnp.float32), prefix

    cache_LP, prompts_backward, prefix = jax.vjp(read_prompts, leaves, has_aux=True)
    student_head = heads.of_student(student, tables, dtype)
    objective = fused.FusedLoss(
        recipe.from_settings(settings.objective),
        tables,
        student_head,
        temperature,
        scorer.head if scorer else None,
        settings.teacher_temperature,
        is_off_policy=settings.train.updates_per_rollout > 1,
    )
    zeros = (
        jax.tree.leaves(_like_weights(optax.tree.zeros_like(student))),
        optax.tree.zeros_like(cache_LP),
    )
    weight_sums, cache_sums = jax.tree.map(jax.new_ref, zeros)
    head_sum_VD = weight_sums[_head_index(student)]

    def add_microbatch(
        batch: tuple[loss.Rows, jax.Array],
    ) -> tuple[loss.Sums, jax.Array, jax.Array]:
        rows, weights_BT = batch
        if scorer:
            targets = scorer(rows.prompt_B, rows.ids_BT, rows.alignment)
            # The teacher finishes before the student starts, so that they share their memory.
            rows = jax.lax.optimization_barrier(rows._replace(targets=targets))

        def read_responses(leaves: list[jax.Array], cache_LP: KeysValues) -> jax.Array:
            return jax.tree.unflatten(structure, leaves).read_responses(
                prefix._replace(cache_LP=cache_LP), rows.prompt_B, rows.ids_BT, dtype, remat
            )

        hidden_BTD, backward = jax.vjp(read_responses, leaves, cache_LP)
        sums, teacher_logprobs_BT, cotangent_BTD = loss.with_gradients(
            objective, head_sum_VD, hidden_BTD, rows, weights_BT, settings
        )
        _add_gradients(backward, cotangent_BTD, weight_sums, cache_sums)
        gap = loss.sampler_gap(student_head, hidden_BTD, rows, temperature)
        return sums, gap, teacher_logprobs_BT

    weights_RT = reductions.token_weights(rows.loss_mask_BT, settings.objective.reduction)
    batches = microbatches.split(
        (rows, weights_RT), rows.ids_BT.shape[1], settings.train.microbatch_tokens
    )
    sums, gaps, teacher_logprobs = jax.lax.map(add_microbatch, batches)
    _add_gradients(prompts_backward, jax.tree.map(jax.freeze, cache_sums), weight_sums)
    gradients = jax.tree.unflatten(structure, map(jax.freeze, weight_sums))
    return (
        _like_weights(gradients),
        jax.tree.map(jnp.sum, sums),
        gaps.sum() / len(weights_RT),
        jax.lax.collapse(teacher_logprobs, 0, 2)[: len(weights_RT)],
    )


def _head_index(model: Decoder) -> int:
    """Where the head's weight is among the model's leaves."""
    (weight,) = jax.tree.leaves(model.lm_head or model.embed_tokens)
    return next(index for index, leaf in enumerate(jax.tree.leaves(model)) if leaf is weight)


def _add_gradients(backward: Any, cotangent: Any, *sums: Any) -> None:
    """Runs a backward pass that adds into `sums` in place, so the gradients never exist twice."""
    backward.with_refs(*sums)(cotangent)


def _like_weights(gradients: Decoder) -> Decoder:
    return weights.map_with_axes(lambda array, axes: sharding.constrain(array, *axes), gradients)

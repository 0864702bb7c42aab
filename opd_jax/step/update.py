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
from opd_jax.objectives import reductions
from opd_jax.ops import head
from opd_jax.step import loss, microbatches, optimizer
from opd_jax.step.optimizer import TrainState
from opd_jax.text.masks import TokenTables
from opd_jax.types import Prompts, Rollout, Targets


class UpdateReport(NamedTuple):
    """One entry for each update."""

    loss: jax.Array
    grad_norm: jax.Array
    tokens: jax.Array
    applied: jax.Array
    sampler_gap: jax.Array


@jax.named_scope("update")
def update(
    state: TrainState,
    prompts: Prompts,
    rollout: Rollout,
    loss_mask_PGT: jax.Array,
    targets: Targets,
    tables: TokenTables,
    rate: jax.Array,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[TrainState, UpdateReport]:
    """Update u takes the u-th of `train.updates_per_rollout` equal runs of rows, in order."""
    updates = settings.train.updates_per_rollout
    prompt_count, group = rollout.lengths_PG.shape
    # Each update reads only the prompts that its rows continue.
    prompt_of_row = (np.arange(prompt_count * group) // group).reshape(updates, -1)
    local_prompt = prompt_of_row - prompt_of_row[:, :1]
    needed = np.minimum(prompt_of_row[:, :1] + np.arange(local_prompt.max() + 1), prompt_count - 1)
    prompts_by_update = jax.tree.map(lambda array_P: array_P[needed], prompts)
    rows_by_update = loss.Rows(
        jnp.asarray(local_prompt, jnp.int32),
        *jax.tree.map(
            lambda array_PG: array_PG.reshape(updates, -1, *array_PG.shape[2:]),
            (rollout.ids_PGT, rollout.lengths_PG, rollout.logprobs_PGT, loss_mask_PGT, targets),
        ),
    )

    def update_once(
        state: TrainState, batch: tuple[Prompts, loss.Rows]
    ) -> tuple[TrainState, UpdateReport]:
        prompts, rows = batch
        gradients, value, gap = _gradients(state.student, prompts, rows, tables, settings, dtype)
        norm, tokens = optax.tree.norm(gradients), rows.loss_mask_BT.sum()
        usable = (tokens > 0) & jnp.isfinite(value) & jnp.isfinite(norm)
        state = optimizer.apply_gradients(
            state, gradients, norm=norm, usable=usable, rate=rate, settings=settings.optimizer
        )
        return state, UpdateReport(value, norm, tokens, usable, gap)

    return jax.lax.scan(update_once, state, (prompts_by_update, rows_by_update))


def _gradients(
    student: Decoder,
    prompts: Prompts,
    rows: loss.Rows,
    tables: TokenTables,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[Decoder, jax.Array, jax.Array]:
    """One update's gradients, loss and sampler gap.

    The prompts run forward once, before the micro-batches, and backward once, after them, with the
    sum of what every response asks of their keys and values.
    """
    remat, temperature = settings.train.remat, settings.rollout.loss_temperature

    # As a plain list, since Flax gives a parameter that holds a mutable array rules of its own.
    leaves, structure = jax.tree.flatten(student)

    def read_prompts(leaves: list[jax.Array]) -> tuple[KeysValues, Prefix]:
        prefix = jax.tree.unflatten(structure, leaves).read_prompts(prompts, dtype, remat)
        # In float32, so that the sum of their cotangents is too.
        return optax.tree.cast(prefix.cache_LP, jnp.float32), prefix

    cache_LP, prompts_backward, prefix = jax.vjp(read_prompts, leaves, has_aux=True)
    student_head = head.make_head(student.head_weight_VD, tables.is_token_V, dtype)
    zeros = (
        jax.tree.leaves(_like_weights(optax.tree.zeros_like(student))),
        optax.tree.zeros_like(cache_LP),
    )
    weight_sums, cache_sums = jax.tree.map(jax.new_ref, zeros)

    def add_microbatch(batch: tuple[loss.Rows, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rows, weights_BT = batch

        def partial_loss(
            leaves: list[jax.Array], cache_LP: KeysValues
        ) -> tuple[jax.Array, jax.Array]:
            student = jax.tree.unflatten(structure, leaves)
            hidden_BTD = student.read_responses(
                prefix._replace(cache_LP=cache_LP), rows.prompt_B, rows.ids_BT, dtype, remat
            )
            losses_BT = loss.token_losses(
                student.head_weight_VD, hidden_BTD, rows.targets, tables.is_token_V, temperature
            )
            return (weights_BT * losses_BT).sum(), hidden_BTD

        value, backward, hidden_BTD = jax.vjp(partial_loss, leaves, cache_LP, has_aux=True)
        _add_gradients(backward, jnp.ones_like(value), weight_sums, cache_sums)
        return value, loss.sampler_gap(student_head, hidden_BTD, rows, temperature)

    weights_RT = reductions.token_weights(rows.loss_mask_BT, settings.objective.reduction)
    batches = microbatches.split(
        (rows, weights_RT), rows.ids_BT.shape[1], settings.train.microbatch_tokens
    )
    values, gaps = jax.lax.map(add_microbatch, batches)
    _add_gradients(prompts_backward, jax.tree.map(jax.freeze, cache_sums), weight_sums)
    gradients = jax.tree.unflatten(structure, map(jax.freeze, weight_sums))
    return _like_weights(gradients), values.sum(), gaps.sum() / len(weights_RT)


def _add_gradients(backward: Any, cotangent: Any, *sums: Any) -> None:
    """Runs a backward pass that adds into `sums` in place, so the gradients never exist twice."""
    backward.with_refs(*sums)(cotangent)


def _like_weights(gradients: Decoder) -> Decoder:
    return weights.map_with_axes(lambda array, axes: sharding.constrain(array, *axes), gradients)

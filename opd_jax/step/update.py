"""All of a rollout's updates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models import lora
from opd_jax.objectives import recipe, reductions
from opd_jax.step import loss, microbatches, optimizer, roles, score, shared_prompts
from opd_jax.step.gradients import Gradients, OverRows, Totals
from opd_jax.step.optimizer import TrainState
from opd_jax.text import masks
from opd_jax.text.masks import TokenTables
from opd_jax.types import Alignment, IfNeeded, PromptPair, Prompts, Rollout, Targets


class UpdateReport(NamedTuple):
    """One entry for each update."""

    loss: jax.Array
    grad_norm: jax.Array
    tokens: jax.Array
    applied: jax.Array
    # A mean over tokens, estimated as well as from `gap_positions` of equal weight.
    sampler_gap: jax.Array
    gap_positions: jax.Array
    # As in `Totals`.
    positions: jax.Array
    # The objective's own metrics, summed over `measured` positions.
    metric_sums: IfNeeded = None
    measured: IfNeeded = None
    # Of the update's rows. An objective that needs both heads has them no earlier.
    teacher_logprobs_RT: IfNeeded = None
    # As in `fused.Outcome`.
    reading_RT: IfNeeded = None
    signal_sums: IfNeeded = None


class Unscored(NamedTuple):
    """In place of `Targets`: each micro-batch is scored as it comes.

    An objective that needs both heads needs the teacher's hidden states, which for a whole rollout
    can be as large as the teacher. A live teacher changes with every update. And with length
    buckets, a micro-batch's targets are only as long as its rows.
    """

    teacher: roles.Frozen
    prompts: Prompts

    def scorer(
        self,
        state: TrainState,
        prompts: PromptPair,
        tables: TokenTables,
        settings: schema.Settings,
        dtype: jnp.dtype,
    ) -> score.Scorer | None:
        """For some of the prompts. None if the objective needs no teacher."""
        teacher, anchor = (f(state, self.teacher, settings) for f in (roles.teacher, roles.anchor))
        if teacher is None or not recipe.from_settings(settings.objective).needs_teacher:
            return None
        anchored = None if anchor is None else (anchor, prompts.student)
        return score.Scorer(teacher, prompts.teacher, tables, settings, dtype, anchored)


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

    def by_update(x_PG: jax.Array) -> jax.Array:
        return sharding.constrain(x_PG.reshape(updates, -1, *x_PG.shape[2:]), None, "rows")

    rows_by_update = _rows(rollout, loss_mask_PGT, scored, alignment, settings, by_update)
    rows_by_update = rows_by_update._replace(prompt_B=jnp.asarray(local_prompt, jnp.int32))

    def update_once(
        state: TrainState, batch: tuple[tuple[Prompts, Prompts], loss.Rows]
    ) -> tuple[TrainState, UpdateReport]:
        both, rows = PromptPair(*batch[0]), batch[1]
        scorer = unscored and unscored.scorer(state, both, tables, settings, dtype)
        weights_RT = reductions.token_weights(rows.loss_mask_BT, settings.objective.reduction)
        gradients = Gradients(state.student, tables, settings, dtype)
        totals = gradients.add(
            both.student, rows, weights_RT, scorer, settings.train.microbatch_tokens
        )
        return _applied(state, gradients.total(), totals, rows, rate, settings)

    return jax.lax.scan(update_once, state, (prompts_by_update, rows_by_update))


def _applied(
    state: TrainState,
    gradients: lora.Trainable,
    totals: Totals,
    rows: loss.Rows,
    rate: jax.Array,
    settings: schema.Settings,
) -> tuple[TrainState, UpdateReport]:
    sums, norm, tokens = totals.sums, optax.tree.norm(gradients), rows.loss_mask_BT.sum()
    usable = (tokens > 0) & jnp.isfinite(sums.loss) & jnp.isfinite(norm)
    state = optimizer.apply_gradients(
        state, gradients, norm=norm, usable=usable, rate=rate, settings=settings.optimizer
    )
    shares_B = rows.lengths_B / jnp.maximum(rows.lengths_B.sum(), 1)
    gap = totals.sampler_gap / jnp.maximum(rows.lengths_B.sum(), 1)
    positions = 1 / (shares_B**2 / rows.lengths_B.clip(1, loss.GAP_POSITIONS)).sum()
    return state, UpdateReport(
        sums.loss,
        norm,
        tokens,
        usable,
        gap,
        jnp.minimum(positions, rows.lengths_B.sum()),
        totals.positions,
        sums.metrics,
        sums.measured,
        totals.teacher_logprobs_RT,
        totals.reading_RT,
        sums.signals,
    )


@jax.named_scope("update")
def update_on_turns(
    state: TrainState,
    prompts: Prompts,
    rollout: Rollout,
    loss_mask_PGT: jax.Array,
    unscored: Unscored,
    tables: TokenTables,
    rate: jax.Array,
    settings: schema.Settings,
    dtype: jnp.dtype,
    alignment: Alignment | None = None,
) -> tuple[TrainState, UpdateReport]:
    """`update` for any number of rows that each have a prompt of their own, so that G is 1.

    Each update's run of rows may end in padding, of length 0, which is not computed. Prompts are
    read a micro-batch at a time.
    """
    by_update = jax.tree.map(
        lambda x_P: x_P.reshape(settings.train.updates_per_rollout, -1, *x_P.shape[1:]),
        (
            (prompts, unscored.prompts),
            _rows(rollout, loss_mask_PGT, Targets(), alignment, settings, lambda x_PG: x_PG[:, 0]),
        ),
    )
    length = prompts.ids_PS.shape[1] + rollout.ids_PGT.shape[2]

    def update_once(state: TrainState, batch: Any) -> tuple[TrainState, UpdateReport]:
        both_prompts, rows = batch
        real_rows = (rows.lengths_B > 0).sum()
        weights_RT = reductions.token_weights(
            rows.loss_mask_BT, settings.objective.reduction, real_rows
        )
        gradients = Gradients(state.student, tables, settings, dtype)

        def read(both_prompts: Any) -> tuple[Prompts, score.Scorer | None]:
            # Padding reads a prompt of one token.
            both = PromptPair(*(p._replace(lengths_P=p.lengths_P.clip(1)) for p in both_prompts))
            return both.student, unscored.scorer(state, both, tables, settings, dtype)

        def with_prompts(both_prompts: Any, over_rows: OverRows) -> Totals:
            return gradients.with_prompts(*read(both_prompts), over_rows)

        def add_microbatch(both_prompts: Any, rows: loss.Rows, weights_BT: jax.Array) -> Totals:
            own, scorer = read(both_prompts)
            return gradients.add(own, rows, weights_BT, scorer, weights_BT.size)

        count, tokens = len(weights_RT), settings.train.microbatch_tokens
        if shared_prompts.is_on(settings):
            shards = sharding.row_shards()
            size = shards * microbatches.rows_per_shard(count, length, tokens, shards)
            totals = shared_prompts.run(with_prompts, both_prompts, rows, weights_RT, size)
        else:
            batches = microbatches.split((both_prompts, rows, weights_RT), length, tokens)
            totals = microbatches.map_first(add_microbatch, batches, real_rows).joined(count)
        return _applied(state, gradients.total(), totals, rows, rate, settings)

    return jax.lax.scan(update_once, state, by_update)


def _rows(
    rollout: Rollout,
    loss_mask_PGT: jax.Array,
    targets: Targets,
    alignment: Alignment | None,
    settings: schema.Settings,
    arrange: Callable[[jax.Array], jax.Array],
) -> loss.Rows:
    """As if each had a prompt of its own."""
    by_response = (rollout.ids_PGT, rollout.lengths_PG, rollout.logprobs_PGT, loss_mask_PGT)
    is_anchored_PGT = None
    if share := settings.objective.anchor_share:
        is_anchored_PGT = masks.highest_entropy(rollout.entropy_PGT, rollout.lengths_PG, share)
    rows = *by_response, targets, alignment, rollout.advantages_PG, is_anchored_PGT
    return loss.Rows(None, *jax.tree.map(arrange, rows))

"""The student learns from a batch, whoever made it: the teacher scores, and updates follow."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from opd_jax import sharding
from opd_jax.objectives import weighting
from opd_jax.objectives.contract import Metrics
from opd_jax.step import optimizer, score, signals
from opd_jax.step.gradients import Gradients, Totals
from opd_jax.step.optimizer import TrainState
from opd_jax.step.packing import packed
from opd_jax.step.spec import Frozen, StepSpec
from opd_jax.text import masks, translation
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, IfNeeded, PromptPair, Rows


class UpdateReport(NamedTuple):
    """Each array has one entry for each update."""

    loss: jax.Array
    grad_norm: jax.Array
    tokens: jax.Array
    applied: jax.Array
    # A mean over tokens, estimated as well as from `gap_positions` of equal weight.
    sampler_gap: jax.Array
    gap_positions: jax.Array
    # Of prompts and responses that the student computed, padding included.
    positions: jax.Array
    # The objective's own metrics, summed over `measured` positions.
    metric_sums: Metrics
    measured: jax.Array


class StepOutputs(NamedTuple):
    # The batch's, with the student's log-probabilities and the alignment that was used.
    rows: Rows
    loss_mask_RT: jax.Array
    # None if the objective needs no teacher.
    teacher_logprobs_RT: IfNeeded
    updates: UpdateReport
    # Scalars, with `log.signals`.
    signals: dict[str, jax.Array]


def learn(
    spec: StepSpec,
    state: TrainState,
    frozen: Frozen,
    tables: TokenTables,
    batch: Batch,
    rate: jax.Array,
) -> tuple[TrainState, StepOutputs]:
    """Makes `spec.updates` updates, each on the next equal share of the batch's rows."""
    # Every device keeps all the rows, which are small, and takes its packs from them.
    rows = jax.tree.map(sharding.constrain, batch.rows)
    if spec.objective.needs_teacher:
        rows = translation.aligned(rows, tables.translation)
    if rows.logprobs_RT is None and _reads_first(spec, rows):
        rows = score.read(spec, state.student, tables, Batch(batch.prompts, rows))
    loss_mask_RT = masks.loss_mask(tables, rows, spec.top_entropy)
    mixing = spec.objective.with_reference
    marked = rows.with_extras(loss_mask=loss_mask_RT, **(mixing.extras(rows) if mixing else {}))

    once: Any = functools.partial(update, spec, frozen, tables, batch.prompts, rate)
    by_update = jax.tree.map(lambda x_R: x_R.reshape(spec.updates, -1, *x_R.shape[1:]), marked)
    state, (report, totals) = jax.lax.scan(once, state, by_update)

    teacher_RT, reading_RT = jax.tree.map(
        lambda x: jax.lax.collapse(x, 0, 2), (totals.teacher_logprobs_RT, totals.reading_RT)
    )
    if reading_RT:
        rows = rows._replace(logprobs_RT=reading_RT[0], entropy_RT=reading_RT[1])
    measured = {}
    if spec.signals:
        measured = signals.of_tokens(rows, teacher_RT, loss_mask_RT)
        measured |= signals.means(totals.probe_sums) if totals.probe_sums else {}
    state = optimizer.averaged(state, spec.ema_decay)
    return state, StepOutputs(rows, loss_mask_RT, teacher_RT, report, measured)


@jax.named_scope("update")
def update(
    spec: StepSpec,
    frozen: Frozen,
    tables: TokenTables,
    prompts: PromptPair,
    rate: jax.Array,
    state: TrainState,
    rows: Rows,
) -> tuple[TrainState, tuple[UpdateReport, Totals]]:
    """Sums the gradient over the rows' micro-batches, and takes one step of the optimiser."""
    lengths_R, loss_mask_RT = rows.lengths_R, rows.extras["loss_mask"]
    reduction = spec.objective.settings.reduction
    weights_RT = weighting.token_weights(loss_mask_RT, reduction, (lengths_R > 0).sum())
    summed = Gradients(spec, state, frozen, tables, rows.with_extras(weight=weights_RT))
    totals = packed(summed.add, Batch(prompts, rows), spec.packing, spec.updates)
    gradients = summed.total()

    norm, tokens = optax.tree.norm(gradients), loss_mask_RT.sum()
    usable = (tokens > 0) & jnp.isfinite(totals.loss) & jnp.isfinite(norm)
    state = optimizer.apply_gradients(
        state, gradients, norm=norm, usable=usable, rate=rate, settings=spec.optimizer
    )
    real = jnp.maximum(lengths_R.sum(), 1)
    gap_positions = 1 / ((lengths_R / real) ** 2 / lengths_R.clip(1, signals.GAP_POSITIONS)).sum()
    report = UpdateReport(
        loss=totals.loss,
        grad_norm=norm,
        tokens=tokens,
        applied=usable,
        sampler_gap=totals.sampler_gap / real,
        gap_positions=jnp.minimum(gap_positions, lengths_R.sum()),
        positions=totals.positions,
        metric_sums=totals.metrics,
        measured=totals.measured,
    )
    return state, (report, totals)


def _reads_first(spec: StepSpec, rows: Rows) -> bool:
    """Says whether the student needs a pass of its own over rows that it did not sample.

    Otherwise the update finds their log-probabilities on its way.
    """
    objective = spec.objective
    has_spans = rows.alignment is not None and rows.alignment.span_RT is not None
    ranks_entropies = spec.top_entropy < 1 or objective.with_reference is not None
    is_needed = "returns" in objective.needs or has_spans or ranks_entropies
    # A second update would find those of weights that have moved.
    return is_needed or spec.updates > 1 or not objective.needs_student_normaliser

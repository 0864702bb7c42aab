"""One update's gradients are summed in place over its micro-batches."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from opd_jax import sharding
from opd_jax.models import lora, weights
from opd_jax.models.decoder import Decoder, KVCache, Prefix
from opd_jax.objectives.contract import Metrics
from opd_jax.ops import chunks, head
from opd_jax.step import score, signals
from opd_jax.step.loss import Loss
from opd_jax.step.optimizer import TrainState
from opd_jax.step.spec import Frozen, StepSpec, find
from opd_jax.text.masks import TokenTables
from opd_jax.types import IfNeeded, PromptPair, Rows


class Totals(NamedTuple):
    """A micro-batch gives these, and its loop adds up the scalars and joins the rows."""

    loss: jax.Array
    # The objective's own, summed over `measured` positions.
    metrics: Metrics
    measured: jax.Array
    # Summed over the tokens.
    sampler_gap: jax.Array
    probe_sums: signals.Sums
    teacher_logprobs_RT: IfNeeded
    # The student's log-probabilities and entropies, if it had not read the rows before.
    reading_RT: IfNeeded


class Gradients:
    """Backward passes add into its arrays, so the gradients never exist twice."""

    def __init__(
        self, spec: StepSpec, state: TrainState, frozen: Frozen, tables: TokenTables
    ) -> None:
        self._spec, self._tables, self._student = spec, tables, state.student
        self._teacher = find(spec.teacher, state, frozen)
        self._reference = (
            find(spec.reference, state, frozen) if spec.objective.with_reference else None
        )
        self._head = score.student_head(state.student, tables, spec.backend.dtype)
        trained = lora.trainable(state.student)
        # As a plain list, since Flax gives a parameter that holds a mutable array rules of its own.
        self._leaves, self._structure = jax.tree.flatten(trained)
        zeros = jax.tree.leaves(_like_weights(optax.tree.zeros_like(trained)))
        self._sums = [jax.new_ref(zero) for zero in zeros]
        self._head_sum_VD = self._sums[_head_index(trained)] if trained is state.student else None
        self._positions = jax.new_ref(jnp.int32(0))

    def total(self) -> tuple[lora.Trainable, jax.Array]:
        """Returns the sum, and how many positions the student computed for it, padding included."""
        gradients = jax.tree.unflatten(self._structure, map(jax.freeze, self._sums))
        return _like_weights(gradients), jax.freeze(self._positions)

    @contextlib.contextmanager
    def prefilled(self, prompts: PromptPair) -> Iterator[Callable[[Rows], Totals]]:
        """Yields what adds the gradient of a micro-batch that continues these prompts.

        The prompts run forward once, before the micro-batches, and backward once, after them, with
        the sum of what every response asks of their keys and values.
        """
        spec, scorer = self._spec, None
        if spec.objective.needs_teacher and not spec.scores_ahead:
            scorer = score.Scorer(spec, self._tables, prompts, self._teacher, self._reference)

        def prefill(leaves: list[jax.Array]) -> tuple[KVCache, Prefix]:
            prefix = self._model(leaves).prefill(prompts.student, spec.backend.dtype, spec.remat)
            # In float32, so that the sum of their cotangents is too.
            return optax.tree.cast(prefix.cache_LP, jnp.float32), prefix

        cache_LP, backward, prefix = jax.vjp(prefill, self._leaves, has_aux=True)
        cache_sums = jax.tree.map(jax.new_ref, optax.tree.zeros_like(cache_LP))
        yield functools.partial(self._add, scorer, prefix._replace(cache_LP=cache_LP), cache_sums)
        backward.with_refs(self._sums)(jax.tree.map(jax.freeze, cache_sums))  # type: ignore[attr-defined]
        _, prompt_rows, _, prompt_length, _ = cache_LP.keys.shape
        self._positions[...] += prompt_rows * prompt_length

    def _add(
        self, scorer: score.Scorer | None, prefix: Prefix, cache_sums: KVCache, rows: Rows
    ) -> Totals:
        spec = self._spec
        if scorer:
            scored = rows.with_extras(**scorer.score(spec.objective, spec.signals, rows))
            # The teacher finishes before the student starts, so that they share their memory.
            rows = jax.lax.optimization_barrier(scored)

        def extend(leaves: list[jax.Array], cache_LP: KVCache) -> jax.Array:
            return self._model(leaves).extend(
                prefix._replace(cache_LP=cache_LP),
                rows.prompt_R,
                rows.ids_RT,
                spec.backend.dtype,
                spec.remat,
            )

        hidden_BTD, backward = jax.vjp(extend, self._leaves, prefix.cache_LP)
        loss = Loss(spec, self._tables, self._head, scorer.heads if scorer else {})
        at = loss.positions(hidden_BTD, rows)
        with head.summing_by_shard(self._head_sum_VD) as head_sum_VD:
            of_chunk = functools.partial(loss.of_chunk, head_sum_VD)
            losses = chunks.map_positions(of_chunk, at, loss.chunk_length(at))
        probe_sums = {}
        if probed := rows.extras.get("probed"):
            shared = score.shared_only(self._head, self._tables)
            probe_sums = signals.probe_sums(
                shared, hidden_BTD, rows, probed, spec.student_temperature
            )
        backward.with_refs(self._sums, cache_sums)(losses.hidden_gradient_D)  # type: ignore[attr-defined]
        self._positions[...] += rows.ids_RT.size

        measured_BT = rows.extras["loss_mask"]
        if at.is_inside_span is not None:
            measured_BT &= ~at.is_inside_span
        return Totals(
            loss=(at.weight * losses.loss).sum(),
            metrics=jax.tree.map(
                lambda x_BT: jnp.where(measured_BT, x_BT, 0).sum(), losses.metrics
            ),
            measured=measured_BT.sum(),
            sampler_gap=signals.sampler_gap(self._head, hidden_BTD, rows, spec.student_temperature),
            probe_sums=probe_sums,
            teacher_logprobs_RT=losses.teacher_logprob,
            reading_RT=losses.reading,
        )

    def _model(self, leaves: list[jax.Array]) -> Decoder:
        return lora.with_trainable(self._student, jax.tree.unflatten(self._structure, leaves))


def _head_index(model: Decoder) -> int:
    """Returns where the head's weight is among the model's leaves."""
    (weight,) = jax.tree.leaves(model.lm_head or model.embed_tokens)
    return next(index for index, leaf in enumerate(jax.tree.leaves(model)) if leaf is weight)


def _like_weights(gradients: lora.Trainable) -> lora.Trainable:
    return weights.map_with_axes(lambda array, axes: sharding.constrain(array, *axes), gradients)

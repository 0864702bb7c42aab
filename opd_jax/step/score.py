"""Models read responses with no gradient: the teacher to score them, the student if it has not."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from opd_jax.models.decoder import Decoder
from opd_jax.objectives import inputs
from opd_jax.objectives.recipe import Recipe
from opd_jax.ops import chunks, head, topk
from opd_jax.ops.distribution import Distribution
from opd_jax.step import signals
from opd_jax.step.spec import ScoreSpec, StepSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, PromptPair, Rows, Summary, Targets


def student_head(student: Decoder, tables: TokenTables, dtype: jnp.dtype) -> head.Head:
    return head.make_head(student.head_weight_VD, tables.is_token_V, dtype, tables.merged_stops_E)


def shared_only(own: head.Head, tables: TokenTables) -> head.Head:
    """Returns the student's head over the tokens that the teacher has too."""
    padding = len(own.is_token_V) - len(tables.is_token_V)
    return own._replace(is_token_V=jnp.pad(tables.is_compared_V, (0, padding)))


def _teacher_heads(
    teacher: Decoder, tables: TokenTables, dtype: jnp.dtype
) -> tuple[head.Head, head.Head]:
    """Returns its own head, and one whose rows are the shared tokens in the student's order."""
    if (translation := tables.translation) is None:
        return (student_head(teacher, tables, dtype),) * 2
    weight_WD = teacher.head_weight_VD
    own = head.make_head(weight_WD, translation.is_token_W, dtype, translation.merged_stops_E)
    # Whole blocks, so that the mesh can still split it.
    rows_V = topk.in_blocks(translation.teacher_id_V.clip(0), 0).ravel()
    reordered = head.make_head(weight_WD[rows_V], tables.is_compared_V, dtype)
    if tables.merged_stops_E is None:
        return own, reordered
    stops_ED = weight_WD[translation.merged_stops_E].astype(dtype)
    return own, reordered._replace(stops=head.MergedStops(tables.merged_stops_E, stops_ED))


class Scorer:
    """The teacher, and a reference model if there is one, have prefilled their prompts."""

    @jax.named_scope("score")
    def __init__(
        self,
        spec: ScoreSpec,
        tables: TokenTables,
        prompts: PromptPair,
        teacher: Decoder,
        reference: Decoder | None = None,
    ) -> None:
        self._tables, self._dtype = tables, spec.backend.dtype
        self._temperature = spec.teacher_temperature
        self._teacher, self._prefix = teacher, teacher.prefill(prompts.teacher, self._dtype)
        self.own_head, in_student_ids = _teacher_heads(teacher, tables, self._dtype)
        # By name, in the student's ids.
        self.heads = {"teacher": in_student_ids}
        self._reference = reference and (reference, reference.prefill(prompts.student, self._dtype))
        if reference:
            self.heads["reference"] = student_head(reference, tables, self._dtype)

    def read(self, rows: Rows) -> Targets:
        """Returns hidden states at the student's positions, and the spans' log-probabilities."""
        alignment, spans_BT = rows.alignment, None
        ids_BU = alignment.teacher_ids_RU if alignment else rows.ids_RT
        hidden_BUD = self._teacher.extend(self._prefix, rows.prompt_R, ids_BU, self._dtype)
        hidden_BTD = {"teacher": hidden_BUD}
        if alignment:
            hidden_BTD["teacher"] = chunks.at_positions(hidden_BUD, alignment.teacher_position_RT)
            logprobs_BU = self._logprobs(hidden_BUD, ids_BU)
            spans_BT = chunks.sum_into(logprobs_BU, alignment.span_RU, rows.ids_RT.shape[1])
        if self._reference:
            reference, prefix = self._reference
            hidden_BTD["reference"] = reference.extend(
                prefix, rows.prompt_R, rows.ids_RT, self._dtype
            )
        return Targets(span_logprob=spans_BT, hidden_D=hidden_BTD)

    @jax.named_scope("score")
    def score(self, objective: Recipe, with_probes: bool, rows: Rows) -> dict[str, Any]:
        """Returns the rows' extras "targets", which hold what the objective needs, and "probed"."""
        targets, summary, extras = self.read(rows), Summary(), {}
        hidden_BTD, own = targets.hidden_D["teacher"], self.heads["teacher"]

        def summarise(chunk: tuple[jax.Array, jax.Array]) -> Summary:
            teacher = Distribution.of(head.logits(own, chunk[0], self._temperature))
            tokens_M, support = head.event_ids(own, chunk[1]), None
            if "support" in objective.needs:
                support = inputs.choose_support(
                    objective.settings,
                    student_MV=None,
                    teacher_MV=teacher.logits_MV,
                    tokens_M=tokens_M,
                    is_compared_V=self._tables.is_compared_V,
                )
            return inputs.summarise(objective.needs, teacher, support, tokens_M)

        if not objective.needs_both_heads:
            targets = targets._replace(hidden_D={})
            if not rows.alignment or objective.compares_tokens:
                limit = head.chunk_length(hidden_BTD)
                summary = chunks.map_positions(summarise, (hidden_BTD, rows.ids_RT), limit)
        elif not rows.alignment and "returns" in objective.needs:
            summary = Summary(sampled_logprob=self._logprobs(hidden_BTD, rows.ids_RT))
        if with_probes:
            k = min(objective.settings.k, len(self._tables.is_token_V))
            extras["probed"] = signals.probe(own, hidden_BTD, rows, k, self._temperature)
        return extras | {"targets": targets._replace(summary=summary)}

    def _logprobs(self, hidden_BUD: jax.Array, ids_BU: jax.Array) -> jax.Array:
        return head.token_logprobs(self.own_head, hidden_BUD, ids_BU, temperature=self._temperature)


def score(spec: StepSpec, teacher: Decoder, tables: TokenTables, batch: Batch) -> Rows:
    """Returns all the rows with the teacher's targets, ahead of the updates."""

    @contextlib.contextmanager
    def prefilled(prompts: PromptPair) -> Iterator[Callable[[Rows], Any]]:
        scorer = Scorer(spec, tables, prompts, teacher)
        yield lambda rows: scorer.score(spec.objective, spec.signals, rows)

    return batch.rows.with_extras(**spec.microbatched(prefilled, batch))


@jax.named_scope("read")
def read(spec: ScoreSpec, student: Decoder, tables: TokenTables, batch: Batch) -> Rows:
    """Returns the rows with the student's log-probabilities and entropies."""
    dtype = spec.backend.dtype
    own = student_head(student, tables, dtype)

    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        model = Distribution.of(head.logits(own, chunk[0], spec.student_temperature))
        return model.at_token(head.event_ids(own, chunk[1])), model.entropy()

    @contextlib.contextmanager
    def prefilled(prompts: PromptPair) -> Iterator[Callable[[Rows], Any]]:
        prefix = student.prefill(prompts.student, dtype)

        def of_rows(rows: Rows) -> tuple[jax.Array, jax.Array]:
            hidden_BTD = student.extend(prefix, rows.prompt_R, rows.ids_RT, dtype)
            return chunks.map_positions(
                of_chunk, (hidden_BTD, rows.ids_RT), head.chunk_length(hidden_BTD)
            )

        yield of_rows

    return with_reading(batch.rows, *spec.microbatched(prefilled, batch))


def with_reading(rows: Rows, logprobs_RT: jax.Array, entropy_RT: jax.Array) -> Rows:
    """Stores the two with zeros in the padding, as the sampler leaves it."""
    logprobs_RT, entropy_RT = (jnp.where(rows.is_real_RT, x, 0) for x in (logprobs_RT, entropy_RT))
    return rows._replace(logprobs_RT=logprobs_RT, entropy_RT=entropy_RT)

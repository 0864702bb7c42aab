"""Models read responses with no gradient: the teacher to score them, the student if it has not."""

import jax
import jax.numpy as jnp

from opd_jax.models.decoder import Decoder
from opd_jax.objectives import inputs
from opd_jax.objectives.recipe import Recipe
from opd_jax.ops import chunks, head, topk
from opd_jax.ops.distribution import Distribution
from opd_jax.packing import Packs, packed
from opd_jax.step.spec import ScoreSpec
from opd_jax.text.masks import TokenTables
from opd_jax.types import Batch, Packed, Rows, Summary, Targets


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
    """It holds the teacher, a reference model if there is one, and their heads for all packs."""

    def __init__(
        self,
        spec: ScoreSpec,
        tables: TokenTables,
        teacher: Decoder,
        reference: Decoder | None = None,
    ) -> None:
        self._tables, self._dtype = tables, spec.backend.dtype
        self._temperature = spec.teacher_temperature
        self._teacher, self._reference = teacher, reference
        self._reference_prompt = spec.reference_prompt
        self.own_head, in_student_ids = _teacher_heads(teacher, tables, self._dtype)
        # By name, in the student's ids.
        self.heads = {"teacher": in_student_ids}
        if reference:
            self.heads["reference"] = student_head(reference, tables, self._dtype)

    @jax.named_scope("score")
    def read(self, rows: Rows, packs: Packs) -> Targets:
        """Returns hidden states at the student's positions, and the spans' log-probabilities."""
        ours, theirs, alignment = packs.student, packs.teacher, rows.alignment
        hidden_BSD = self._teacher(theirs, self._dtype)
        position_BC = ours.take(alignment.teacher_position_RT) if alignment else ours.position_BC
        hidden_BCD = {"teacher": theirs.at(hidden_BSD, ours.row_BC, position_BC)}
        if self._reference:
            own: Packed = getattr(packs, self._reference_prompt)
            hidden_BSD = self._reference(own, self._dtype)
            hidden_BCD["reference"] = own.at(hidden_BSD, ours.row_BC, ours.position_BC)
        if not alignment:
            return Targets(hidden_D=hidden_BCD)
        arrays = theirs.responses(hidden_BSD), theirs.take(alignment.teacher_ids_RU)
        logprobs_BC = packs.map_positions(self._logprobs, arrays, count=theirs.used)
        span_BC = ours.place(theirs.row_BC, theirs.take(alignment.span_RU))
        spans_BC = chunks.sum_into(logprobs_BC, span_BC, ours.row_BC.shape[1])
        return Targets(span_logprob=spans_BC, hidden_D=hidden_BCD)

    @jax.named_scope("score")
    def reduced(self, objective: Recipe, rows: Rows, packs: Packs, read: Targets) -> Targets:
        """Turns what `read` gave into what the objective needs."""
        arrays = read.hidden_D["teacher"], packs.student.take(rows.ids_RT)
        own = self.heads["teacher"]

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

        if objective.needs_both_heads:
            if rows.alignment or "returns" not in objective.needs:
                return read
            return read._replace(
                summary=Summary(sampled_logprob=packs.map_positions(self._logprobs, arrays))
            )
        if rows.alignment and not objective.compares_tokens:
            return read._replace(hidden_D={})
        return read._replace(hidden_D={}, summary=packs.map_positions(summarise, arrays))

    def _logprobs(self, chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
        teacher = Distribution.of(head.logits(self.own_head, chunk[0], self._temperature))
        return teacher.at_token(head.event_ids(self.own_head, chunk[1]))


@jax.named_scope("read")
def read(spec: ScoreSpec, student: Decoder, tables: TokenTables, batch: Batch) -> Rows:
    """Returns the rows with the student's log-probabilities and entropies."""
    own = student_head(student, tables, spec.backend.dtype)

    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        model = Distribution.of(head.logits(own, chunk[0], spec.student_temperature))
        return model.at_token(head.event_ids(own, chunk[1])), model.entropy()

    def of_packs(packs: Packs) -> tuple[jax.Array, jax.Array]:
        hidden_BCD = packs.student.responses(student(packs.student, spec.backend.dtype))
        return packs.map_positions(of_chunk, (hidden_BCD, packs.student.take(batch.rows.ids_RT)))

    logprobs_RT, entropy_RT = packed(of_packs, batch, spec.packing)
    return batch.rows._replace(logprobs_RT=logprobs_RT, entropy_RT=entropy_RT)

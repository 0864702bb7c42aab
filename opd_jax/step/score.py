"""The teacher scores every prefix of the responses."""

import jax
import jax.numpy as jnp

from opd_jax.config import schema
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import inputs, recipe, supports
from opd_jax.ops import chunks, head
from opd_jax.ops.distribution import Distribution
from opd_jax.step import buckets, heads, microbatches, probes
from opd_jax.text.masks import TokenTables
from opd_jax.types import Alignment, Prompts, Targets


class Scorer:
    """A teacher that has read its prompts. Build it once, outside the loop over micro-batches."""

    def __init__(
        self,
        teacher: Decoder,
        prompts: Prompts,
        tables: TokenTables,
        settings: schema.Settings,
        dtype: jnp.dtype,
        anchor: tuple[Decoder, Prompts] | None = None,
    ) -> None:
        """An `anchor` comes with the student's prompts."""
        self._teacher, self._tables, self._dtype = teacher, tables, dtype
        self._recipe = recipe.from_settings(settings.objective)
        self._temperature = settings.teacher_temperature
        self.prompt_cap = prompts.ids_PS.shape[1]
        self._prefix = teacher.read_prompts(prompts, dtype)
        self._own_head = heads.of_teacher(teacher, tables, dtype)
        self.head = heads.of_teacher_in_student_ids(teacher, tables, dtype)
        self._anchor = anchor and (anchor[0], anchor[0].read_prompts(anchor[1], dtype))
        self.anchor_head = anchor and heads.of_student(anchor[0], tables, dtype)

    def read(
        self, prompt_B: jax.Array | None, ids_BT: jax.Array, alignment: Alignment | None
    ) -> tuple[jax.Array, jax.Array]:
        """Hidden states at the student's positions, and at the teacher's own."""
        ids_BU = alignment.teacher_ids_U if alignment else ids_BT
        hidden_BUD = self._teacher.read_responses(self._prefix, prompt_B, ids_BU, self._dtype)
        if alignment is None:
            return hidden_BUD, hidden_BUD
        at_positions = jax.vmap(lambda hidden_UD, positions_T: hidden_UD[positions_T])
        return at_positions(hidden_BUD, alignment.teacher_position_T), hidden_BUD

    @jax.named_scope("score")
    def __call__(
        self,
        prompt_B: jax.Array | None,
        ids_BT: jax.Array,
        alignment: Alignment | None = None,
        lengths_B: jax.Array | None = None,
    ) -> Targets:
        """With `lengths_B`, it also takes the probes for the signals."""
        hidden_BTD, hidden_BUD = self.read(prompt_B, ids_BT, alignment)
        targets = Targets()
        if self._recipe.needs_both_heads:
            targets = Targets(hidden_TD=hidden_BTD)
            if self._anchor:
                anchor, prefix = self._anchor
                anchor_BTD = anchor.read_responses(prefix, prompt_B, ids_BT, self._dtype)
                targets = targets._replace(anchor_hidden_TD=anchor_BTD)
            if alignment is None and "returns" in self._recipe.needs:
                targets = targets._replace(sampled_logprobs_T=self._logprobs(hidden_BTD, ids_BT))
        elif alignment is None or self._recipe.compares_tokens:
            limit = head.chunk_length(hidden_BTD)
            targets = chunks.map_positions(self._summarise, hidden_BTD, ids_BT, limit=limit)
        if lengths_B is not None:
            hidden_BCD = probes.at(hidden_BTD, probes.positions(ids_BT, lengths_B, by_length=True))
            k = min(self._recipe.settings.k, len(self._tables.is_token_V))
            probed = probes.of_teacher(self.head, hidden_BCD, k, self._temperature)
            targets = targets._replace(probed=probed)
        if alignment is None:
            return targets
        logprobs_BU = self._logprobs(hidden_BUD, alignment.teacher_ids_U)
        return targets._replace(
            span_logprobs_T=chunks.sum_into(logprobs_BU, alignment.span_U, ids_BT.shape[1])
        )

    def _logprobs(self, hidden_BUD: jax.Array, ids_BU: jax.Array) -> jax.Array:
        own = self._own_head
        return head.token_logprobs(own, hidden_BUD, ids_BU, temperature=self._temperature)

    def _summarise(self, hidden_MD: jax.Array, ids_M: jax.Array) -> Targets:
        teacher = Distribution.of(head.logits(self.head, hidden_MD, self._temperature))
        tokens_M, support = head.event_ids(self.head, ids_M), None
        if "support" in self._recipe.needs:
            support = supports.choose(
                self._recipe.settings,
                student_MV=None,
                teacher_MV=teacher.logits_MV,
                tokens_M=tokens_M,
                is_compared_V=self._tables.is_compared_V,
            )
        return inputs.summarise(self._recipe.needs, teacher, support, tokens_M)


def score(
    teacher: Decoder,
    prompts: Prompts,
    ids_PGT: jax.Array,
    tables: TokenTables,
    settings: schema.Settings,
    dtype: jnp.dtype,
    alignment: Alignment | None = None,
    lengths_PG: jax.Array | None = None,
    with_probes: bool = True,
) -> Targets:
    """Targets [P, G, ...] for the ids as they were sampled, after the teacher's own prompts.

    With `lengths_PG`, it may skip padding, and takes the probes.
    """
    with jax.named_scope("score"):
        scorer = Scorer(teacher, prompts, tables, settings, dtype)
    tokens, (_, group, cap) = settings.train.microbatch_tokens, ids_PGT.shape
    probed_PG, cuts = lengths_PG if with_probes else None, buckets.lengths(settings, cap)
    if lengths_PG is None or alignment or len(cuts) == 1:
        return microbatches.map_responses(scorer, ids_PGT, tokens, alignment, probed_PG)

    def of_rows(rows: tuple[jax.Array, jax.Array, jax.Array | None], length: int) -> Targets:
        prompt_B, ids_BT, probed_B = rows
        return scorer(prompt_B, ids_BT[:, :length], None, probed_B)

    by_row = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (ids_PGT, probed_PG))
    rows_R = jnp.arange(lengths_PG.size) // group, *by_row
    targets = buckets.run(
        of_rows, rows_R, lengths_PG.ravel(), cuts, tokens, prompts.ids_PS.shape[1]
    )
    return jax.tree.map(lambda x_R: x_R.reshape(-1, group, *x_R.shape[1:]), targets)

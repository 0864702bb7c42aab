"""Samples responses for evaluation, and takes their exact reverse KL if there is a teacher."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data.examples import Example
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import divergences, inputs
from opd_jax.ops import chunks, head
from opd_jax.ops.distribution import Distribution
from opd_jax.sampling import sampler
from opd_jax.sampling.episodes import Write
from opd_jax.step import heads, microbatches, precision, program, score
from opd_jax.step.turns import TurnWriter
from opd_jax.text import masks
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.types import Alignment, PromptPair, Prompts, Rollout, Sampled


class Response(NamedTuple):
    example: Example
    ids: list[int]
    truncated: bool
    summed_kl: float = 0.0
    # Positions with no KL: all without a teacher, and some with different tokenizers.
    uncompared: int = 0
    # The response as the teacher read it, if its vocabulary differs.
    teacher_ids: list[int] | None = None
    # Whether it came from logits that were not finite, and so means nothing.
    is_broken: bool = False

    @property
    def compared_tokens(self) -> int:
        return len(self.ids) - self.uncompared


class Answered(NamedTuple):
    responses: list[Response]
    decode_steps: int


class Models(NamedTuple):
    student: Decoder
    teacher: Decoder | None
    tables: masks.TokenTables


class Responder:
    """Holds the compiled programs. It reads the models and changes nothing that training uses.

    A model whose outputs are not finite is a `UserError`, before anything is graded or saved. With
    `admits_broken`, its responses are marked instead.
    """

    def __init__(
        self,
        settings: schema.Settings,
        mesh: Mesh,
        dtype: jnp.dtype,
        aligner: ByteAligner | None,
        *,
        admits_broken: bool = False,
    ) -> None:
        self._admits_broken = admits_broken
        self._settings, self._mesh, self._dtype, self._aligner = settings, mesh, dtype, aligner
        self._samplers: dict[schema.Sampling, Any] = {}
        self._turn_writers: dict[tuple[schema.Sampling, int], TurnWriter] = {}
        compare = functools.partial(_compare, settings=settings, dtype=dtype)
        self._compare = program.jit_replicated(compare, mesh)

    def __call__(
        self,
        models: Models,
        examples: Sequence[Example],
        batch: PromptPair,
        sampling: schema.Sampling,
        stream: int,
        first: int = 0,
    ) -> Answered:
        """Responses to `examples`, which are the first prompts of `batch`.

        Their randomness comes from the seed, `stream`, and their numbers counted from `first`.
        """
        hosts.stop_if_asked()
        return hosts.interruptible(self._respond, models, examples, batch, sampling, stream, first)

    def turns(self, models: Models, sampling: schema.Sampling, max_prompt_tokens: int) -> Write:
        """What writes the turns of up to `sampling.rows` episodes."""
        if (key := (sampling, max_prompt_tokens)) not in self._turn_writers:
            self._turn_writers[key] = TurnWriter(self._settings, *key, self._mesh, self._dtype)
        write = self._turn_writers[key].for_step(models.student, models.tables, step=0)

        def checked(examples: Mapping[int, Example], turn: int) -> Sampled:
            sampled = write(examples, turn)
            sampler.require_finite(sampled.rollout)
            return sampled

        return checked

    def _respond(
        self,
        models: Models,
        examples: Sequence[Example],
        batch: PromptPair,
        sampling: schema.Sampling,
        stream: int,
        first: int,
    ) -> Answered:
        if sampling not in self._samplers:
            sample = functools.partial(
                _sample, settings=self._settings, sampling=sampling, dtype=self._dtype
            )
            self._samplers[sampling] = program.jit_replicated(sample, self._mesh)
        student, teacher, tables = models
        with jax.set_mesh(self._mesh):
            arguments = student, tables, batch.student, self._settings.seed, stream, first
            rollout, counts = jax.device_get(self._samplers[sampling](*arguments))
            kl_PG = compared_PG = np.zeros_like(rollout.lengths_PG)
            alignment = None
            if teacher is not None:
                alignment = self._aligner and self._aligner(rollout.ids_PGT, rollout.lengths_PG)
                kl_PG, compared_PG, alignment = jax.device_get(
                    self._compare(student, teacher, tables, batch, rollout, alignment)
                )
        broken_PG = sampler.is_broken(rollout)
        if not self._admits_broken:
            sampler.require_finite(rollout)
            if not np.isfinite(kl_PG).all():
                raise sampler.not_finite("teacher's")
        responses = [
            Response(
                examples[row[0]],
                rollout.ids_PGT[row][:length].tolist(),
                bool(rollout.truncated_PG[row]),
                float(kl_PG[row]),
                int(length - compared_PG[row]),
                alignment.row(*row)[0] if alignment else None,
                bool(broken_PG[row]),
            )
            for row, length in np.ndenumerate(rollout.lengths_PG[: len(examples)])
        ]
        return Answered(responses, int(counts.passes))


def _sample(
    student: Decoder,
    tables: masks.TokenTables,
    prompts: Prompts,
    seed: Any,
    stream: Any,
    first: Any,
    *,
    settings: schema.Settings,
    sampling: schema.Sampling,
    dtype: jnp.dtype,
) -> Sampled:
    key = jax.random.fold_in(program.step_key(seed, 0), stream)
    with precision.numerics(settings, dtype):
        return sampler.sample(student, prompts, key, tables, sampling, dtype, first_prompt=first)


def _compare(
    student: Decoder,
    teacher: Decoder,
    tables: masks.TokenTables,
    prompts: PromptPair,
    rollout: Rollout,
    alignment: Alignment | None,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[jax.Array, jax.Array, Alignment | None]:
    """Each response's summed KL (all shared tokens, temperature 1, no masks), and its positions."""
    alignment = alignment or program.align_on_device(tables, rollout)
    student_head = heads.shared_only(heads.of_student(student, tables, dtype), tables)

    def chunk_kl(student_MD: jax.Array, teacher_MD: jax.Array) -> jax.Array:
        both = inputs.of_vocabulary(
            Distribution.of(head.logits(student_head, student_MD)),
            Distribution.of(head.logits(scorer.head, teacher_MD)),
            len(tables.is_token_V),
        )
        return divergences.never_negative(divergences.kl(both["log_p_all"], both["log_q_all"]))

    def rows_kl(prompt_B: jax.Array, ids_BT: jax.Array, aligned: Alignment | None) -> jax.Array:
        student_BTD = student.read_responses(prefix, prompt_B, ids_BT, dtype)
        teacher_BTD, _ = scorer.read(prompt_B, ids_BT, aligned)
        limit = head.chunk_length(student_BTD)
        return chunks.map_positions(chunk_kl, student_BTD, teacher_BTD, limit=limit)

    with precision.numerics(settings, dtype):
        prefix = student.read_prompts(prompts.student, dtype)
        scorer = score.Scorer(teacher, prompts.teacher, tables, settings, dtype)
        kl_PGT = microbatches.map_responses(
            rows_kl, rollout.ids_PGT, settings.train.microbatch_tokens, alignment
        )
    cap = kl_PGT.shape[-1]
    compared_PGT = masks.within(rollout.lengths_PG, cap)
    if alignment:
        compared_PGT &= alignment.is_compared_T
    return jnp.where(compared_PGT, kl_PGT, 0).sum(-1), compared_PGT.sum(-1), alignment

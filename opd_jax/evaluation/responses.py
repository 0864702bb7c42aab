"""Samples responses for evaluation, and takes their exact reverse KL if there is a teacher."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from opd_jax import hosts
from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.data.examples import Example, prompt_pair
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import inputs
from opd_jax.ops import chunks, head
from opd_jax.ops.distribution import Distribution
from opd_jax.sampling.generator import Generator
from opd_jax.step import microbatches, score
from opd_jax.step.spec import ScoreSpec
from opd_jax.text import translation
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.text.masks import TokenTables
from opd_jax.types import Alignment, Batch, PromptPair, Rows


class Response(NamedTuple):
    example: Example
    ids: list[int]
    truncated: bool
    summed_kl: float = 0.0
    # Positions with a KL: none without a teacher, and not all with different tokenizers.
    compared_tokens: int = 0
    # The response as the teacher read it, if its vocabulary differs.
    teacher_ids: list[int] | None = None


class Answered(NamedTuple):
    responses: list[Response]
    decode_steps: int


@dataclasses.dataclass(frozen=True)
class Responder:
    """It reads the models, and changes nothing that training uses."""

    generator: Generator
    # To take the KL from.
    teacher: Decoder | None = None
    aligner: ByteAligner | None = None
    microbatch_tokens: int = 0

    def __call__(
        self,
        examples: Sequence[Example],
        sampling: schema.Sampling,
        widths: tuple[int, int],
        stream: int,
        first: int = 0,
    ) -> Answered:
        """Answers up to `sampling.prompts` examples, numbered from `first` in `stream`."""
        hosts.stop_if_asked()
        prompts, numbers = [e.student_ids for e in examples], range(first, first + len(examples))
        rows, counts = self.generator.substream(stream)(prompts, sampling, widths[0], numbers)
        responses = [
            Response(examples[prompt], *response)
            for prompt, response in zip(rows.prompt_R, rows.responses(), strict=True)
        ]
        if self.teacher is not None:
            rows = rows.padded(sampling.rows)
            batch = Batch(
                prompt_pair(examples, widths, sampling.prompts),
                self.aligner(rows) if self.aligner else rows,
            )
            own = self.generator
            spec = ScoreSpec(own.backend, microbatches.Even(self.microbatch_tokens))
            arguments = own.model, self.teacher, own.tables, batch
            kl_R, compared_R, alignment = Program(_compare, spec, own.mesh, arguments).run()
            responses = [
                response._replace(
                    summed_kl=float(kl_R[row]),
                    compared_tokens=int(compared_R[row]),
                    teacher_ids=alignment.row(row)[0] if alignment else None,
                )
                for row, response in enumerate(responses)
            ]
        return Answered(responses, int(counts.passes))


def _compare(
    spec: ScoreSpec, student: Decoder, teacher: Decoder, tables: TokenTables, batch: Batch
) -> tuple[jax.Array, jax.Array, Alignment | None]:
    """Returns each row's KL and its positions: all shared tokens, temperature 1, no masks."""
    rows, dtype = translation.aligned(batch.rows, tables.translation), spec.backend.dtype
    student_head = score.shared_only(score.student_head(student, tables, dtype), tables)

    @contextlib.contextmanager
    def prefilled(prompts: PromptPair) -> Iterator[Callable[[Rows], jax.Array]]:
        prefix = student.prefill(prompts.student, dtype)
        scorer = score.Scorer(spec, tables, prompts, teacher)

        def of_chunk(hidden_MD: tuple[jax.Array, jax.Array]) -> jax.Array:
            both = inputs.of_vocabulary(
                Distribution.of(head.logits(student_head, hidden_MD[0])),
                Distribution.of(head.logits(scorer.heads["teacher"], hidden_MD[1])),
                len(tables.is_token_V),
            )
            return inputs.never_negative(inputs.kl(both["log_p_all"], both["log_q_all"]))

        def of_rows(rows: Rows) -> jax.Array:
            ours_BTD = student.extend(prefix, rows.prompt_R, rows.ids_RT, dtype)
            theirs_BTD = scorer.read(rows).hidden_D["teacher"]
            return chunks.map_positions(
                of_chunk, (ours_BTD, theirs_BTD), head.chunk_length(ours_BTD)
            )

        yield of_rows

    kl_RT, compared_RT = spec.microbatched(prefilled, Batch(batch.prompts, rows)), rows.is_real_RT
    if rows.alignment:
        compared_RT &= rows.alignment.is_compared_RT
    return jnp.where(compared_RT, kl_RT, 0).sum(-1), compared_RT.sum(-1), rows.alignment

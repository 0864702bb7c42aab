"""The exact reverse KL between student and teacher, on the student's held-out responses."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.evaluation.repetition import repeated_tokens
from opd_jax.models.decoder import Decoder
from opd_jax.objectives import divergences
from opd_jax.ops import chunks, head
from opd_jax.rollout import sampler
from opd_jax.step import microbatches, precision, program
from opd_jax.tasks.prompt_set import Example, PromptSet
from opd_jax.text import masks
from opd_jax.types import PromptPair, Rollout


class Response(NamedTuple):
    example: Example
    ids: list[int]
    truncated: bool
    summed_kl: float


def summarise(responses: list[Response]) -> dict[str, float]:
    tokens = sum(len(response.ids) for response in responses)
    return {
        "eval/kl": sum(response.summed_kl for response in responses) / tokens,
        "eval/repetition": sum(repeated_tokens(response.ids) for response in responses) / tokens,
        "eval/length": tokens / len(responses),
        "eval/truncated": sum(response.truncated for response in responses) / len(responses),
    }


class HeldOutEvaluator:
    """Samples as training does, but with the same randomness each time, so steps compare fairly."""

    def __init__(
        self, prompts: PromptSet, settings: schema.Settings, mesh: Mesh, dtype: jnp.dtype
    ) -> None:
        self._prompts, self._seed, self._mesh = prompts, settings.seed, mesh
        # No more prompts or rows at once than a training step has.
        most_prompts = min(settings.rollout.prompts, settings.rollout.rows // settings.eval.samples)
        self._batch_size = chunks.even_size(len(prompts.heldout), most_prompts)
        self._program = jax.jit(
            functools.partial(_sample_and_compare, settings=settings, dtype=dtype),
            out_shardings=sharding.replicated(mesh),
            compiler_options=program.compiler_options(mesh),
        )

    def __call__(
        self, student: Decoder, teacher: Decoder, tables: masks.TokenTables
    ) -> list[Response]:
        responses = []
        for start in range(0, len(self._prompts.heldout), self._batch_size):
            examples = self._prompts.heldout[start : start + self._batch_size]
            batch = self._prompts.batch(
                examples + examples[:1] * (self._batch_size - len(examples))
            )
            with jax.set_mesh(self._mesh):
                outputs = self._program(student, teacher, tables, batch, self._seed, start)
            rollout, kl_PG = jax.device_get(outputs)
            for prompt, example in enumerate(examples):
                for sample, length in enumerate(rollout.lengths_PG[prompt]):
                    ids = rollout.ids_PGT[prompt, sample, :length].tolist()
                    truncated = bool(rollout.truncated_PG[prompt, sample])
                    responses.append(
                        Response(example, ids, truncated, float(kl_PG[prompt, sample]))
                    )
        return responses


def _sample_and_compare(
    student: Decoder,
    teacher: Decoder,
    tables: masks.TokenTables,
    prompts: PromptPair,
    seed: Any,
    start: Any,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> tuple[Rollout, jax.Array]:
    """Responses, and the sum of each one's KL: whole vocabulary, temperature 1, nothing masked."""
    sampling = dataclasses.replace(settings.rollout, group_size=settings.eval.samples)
    key = jax.random.fold_in(program.step_key(seed, 0), start)
    models = (student, teacher)
    heads = [head.make_head(model.head_weight_VD, tables.is_token_V, dtype) for model in models]

    def chunk_kl(*hidden_BCD: jax.Array) -> jax.Array:
        student_BCV, teacher_BCV = (
            head.logits(*pair)[..., : len(tables.is_token_V)]
            for pair in zip(heads, hidden_BCD, strict=True)
        )
        return divergences.reverse_kl(
            student_logits=student_BCV, teacher_logits=teacher_BCV, valid=tables.is_token_V
        )

    def rows_kl(prompt_B: jax.Array, ids_BT: jax.Array) -> jax.Array:
        hidden_BTD = [
            model.read_responses(prefix, prompt_B, ids_BT, dtype)
            for model, prefix in zip(models, prefixes, strict=True)
        ]
        return chunks.map_time(chunk_kl, *hidden_BTD, limit=head.chunk_length(hidden_BTD[0]))

    with precision.exact_matmuls(dtype):
        rollout = sampler.sample(student, prompts.student, key, tables, sampling, dtype)
        prefixes = [
            model.read_prompts(own, dtype) for model, own in zip(models, prompts, strict=True)
        ]
        kl_PGT = microbatches.map_responses(
            rows_kl, rollout.ids_PGT, settings.train.microbatch_tokens
        )
    real_PGT = masks.within(rollout.lengths_PG, sampling.max_new_tokens)
    return rollout, jnp.where(real_PGT, kl_PGT, 0).sum(-1)

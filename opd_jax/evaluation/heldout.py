"""Held-out prompts: the exact reverse KL on the student's responses, and its loss on the data's."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from opd_jax import hosts
from opd_jax.config import schema
from opd_jax.data.examples import Example
from opd_jax.data.prompt_set import PromptSet
from opd_jax.evaluation.repetition import repeated_tokens
from opd_jax.evaluation.responses import Answered, Models, Responder, Response
from opd_jax.models.decoder import Decoder
from opd_jax.ops import chunks
from opd_jax.step import precision, program, reading
from opd_jax.text import masks
from opd_jax.text.byte_alignment import ByteAligner
from opd_jax.types import Prompts, Rollout

METRICS = ("eval/kl", "eval/repetition", "eval/length", "eval/truncated")
ACCURACY, LOSS = "eval/accuracy", "eval/loss"


def metric_names(settings: schema.Settings) -> list[str]:
    if not settings.holdout:
        return []
    names = [name for name in METRICS if settings.teacher.model or name != "eval/kl"]
    return names + [LOSS] * (settings.responses.writer == "data")


def summarise(responses: list[Response]) -> dict[str, float]:
    if any(response.is_broken for response in responses):
        return dict.fromkeys(METRICS, math.nan)
    tokens = sum(len(response.ids) for response in responses)
    compared = sum(response.compared_tokens for response in responses)
    return {
        "eval/kl": sum(response.summed_kl for response in responses) / (compared or math.nan),
        "eval/repetition": sum(repeated_tokens(response.ids) for response in responses) / tokens,
        "eval/length": tokens / len(responses),
        "eval/truncated": sum(response.truncated for response in responses) / len(responses),
    }


class HeldOutEvaluator:
    """Samples as training does, but with the same randomness each time, so steps compare fairly."""

    def __init__(
        self,
        prompts: PromptSet,
        settings: schema.Settings,
        mesh: Mesh,
        dtype: jnp.dtype,
        aligner: ByteAligner | None = None,
    ) -> None:
        self._prompts = prompts
        # No more prompts or rows at once than a training step has.
        most_prompts = min(settings.rollout.prompts, settings.rollout.rows // settings.eval.samples)
        self._batch_size = chunks.even_size(len(prompts.heldout), most_prompts)
        self._sampling = dataclasses.replace(settings.rollout, group_size=settings.eval.samples)
        # So that the log shows when a run diverged.
        self._respond = Responder(settings, mesh, dtype, aligner, admits_broken=True)
        self._mesh = mesh
        read = functools.partial(_read, settings=settings, dtype=dtype)
        self._read = program.jit_replicated(read, mesh)

    def __call__(
        self, student: Decoder, teacher: Decoder | None, tables: masks.TokenTables
    ) -> Answered:
        models, responses, passes = Models(student, teacher, tables), [], 0
        for start, count, examples in self._batches():
            batch = self._prompts.batch(examples)
            answered = self._respond(models, examples[:count], batch, self._sampling, start)
            responses += answered.responses
            passes += answered.decode_steps
        return Answered(responses, passes)

    def loss(
        self,
        student: Decoder,
        tables: masks.TokenTables,
        as_rollout: Callable[[Sequence[Example]], Rollout],
    ) -> float:
        """The mean of `-log p` over the tokens of the data's own held-out responses."""
        total = tokens = 0.0
        for _, count, examples in self._batches():
            arguments = student, self._prompts.batch(examples).student, as_rollout(examples), tables

            def read(arguments: tuple[object, ...] = arguments) -> Rollout:
                with jax.set_mesh(self._mesh):
                    return jax.device_get(self._read(*arguments))

            rollout = hosts.interruptible(read)
            total -= float(rollout.logprobs_PGT[:count].sum())
            tokens += float(rollout.lengths_PG[:count].sum())
        return total / tokens

    def _batches(self) -> Iterator[tuple[int, int, list[Example]]]:
        """Where each starts, how many of its examples are not padding, and all of them."""
        for start in range(0, len(self._prompts.heldout), self._batch_size):
            examples = self._prompts.heldout[start : start + self._batch_size]
            yield start, len(examples), examples + examples[:1] * (self._batch_size - len(examples))


def _read(
    student: Decoder,
    prompts: Prompts,
    rollout: Rollout,
    tables: masks.TokenTables,
    *,
    settings: schema.Settings,
    dtype: jnp.dtype,
) -> Rollout:
    with precision.numerics(settings, dtype):
        return reading.read(student, prompts, rollout, tables, settings, dtype)

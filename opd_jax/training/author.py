"""One model that writes responses, with nothing to train and no second model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax

from opd_jax.config import schema
from opd_jax.data.examples import Example
from opd_jax.data.prompt_set import pad
from opd_jax.evaluation.responses import Models, Responder, Response
from opd_jax.models import pair
from opd_jax.models.decoder import Decoder
from opd_jax.planning import layout, memory
from opd_jax.setup import devices, task
from opd_jax.step import precision
from opd_jax.types import PromptPair

# Evaluations have the one above, and the held-out prompts count from 0.
_STREAM = 2**31 - 2

# Takes up to `rollout.prompts` examples, the length to pad them to, and the first one's number.
Respond = Callable[[Sequence[Example], int, int], list[Response]]


@contextlib.contextmanager
def loaded(member: pair.Member, settings: schema.Settings) -> Iterator[Respond]:
    """`member` answers each example's `student_ids`. Its weights are freed on leaving."""
    settings = dataclasses.replace(
        settings,
        student=schema.Model(member.source.name),
        rollout=dataclasses.replace(settings.rollout, ignore_stop=False),
        lora=schema.Lora(),
    )
    settings = layout.for_sampling(settings, jax.devices())
    memory.require_sampling_fits(settings, jax.devices())
    mesh = task.make_mesh(settings)
    dtype = precision.compute_dtype(settings.precision, jax.devices()[0])
    tables = devices.own_tables(member, mesh)
    responder = Responder(settings, mesh, dtype, None)

    def respond(
        model: Decoder, examples: Sequence[Example], width: int, first: int
    ) -> list[Response]:
        prompts = [example.student_ids for example in examples]
        padded = pad(prompts + prompts[:1] * (settings.rollout.prompts - len(prompts)), width)
        models, batch = Models(model, None, tables), PromptPair(padded, padded)
        return responder(models, examples, batch, settings.rollout, _STREAM, first).responses

    with devices.frozen(member, mesh, dtype) as model:
        yield functools.partial(respond, model)

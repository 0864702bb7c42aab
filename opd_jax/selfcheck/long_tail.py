"""Drafting and carrying over run on the device's own kernels, and the trainer reads the result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax import compiling, sharding
from opd_jax.compiling import Program
from opd_jax.config import schema
from opd_jax.ops.backends import Backend
from opd_jax.packing import Packing
from opd_jax.sampling import carrying
from opd_jax.sampling.generator import Generator
from opd_jax.selfcheck import small_step, synthetic
from opd_jax.selfcheck.results import Check, Result
from opd_jax.step import score
from opd_jax.step.spec import ScoreSpec
from opd_jax.types import Batch, PromptPair

# With so few tokens, guesses come true. The last of them stops.
_STEPS, _CAP, _TOKENS = 3, 40, 8


def checks(tiny: bool) -> list[Check]:
    return [Check("step/long_tail", functools.partial(_run, 60 if tiny else 250), seconds=150)]


def _run(prompt: int, result: Result) -> None:
    """The weights stay as they are, so every token's two log-probabilities must agree.

    The responses to the longest prompt cross into another page.
    """
    settings, shape = small_step.settings_for(_CAP), small_step.STUDENT
    mesh = sharding.make_mesh(settings.mesh, jax.devices())
    # Waiting for the old rows leaves slots idle, and free for guesses.
    sampling = dataclasses.replace(
        settings.rollout, slots=0, draft_tokens=3, max_age=1, stop_loops=True
    )
    backend, packing = Backend.of(mesh, settings.precision, "auto"), Packing(2 * _CAP)
    model = synthetic.model(shape, mesh, jnp.float32, 0)
    tables = synthetic.tables(_TOKENS, mesh)
    student = Generator(model, tables, backend, mesh, (0,), step=1)
    spec = carrying.CarrySpec(student.spec(sampling), packing, together=1, updates=1)
    prompts = synthetic.request(schema.Sampling(2 * sampling.prompts), prompt).prompts

    carried, gaps, resumed, drafted = carrying.at_start(sampling), [], [], 0
    for step in range(1, _STEPS + 1):
        new_R = step * sampling.rows + np.arange(sampling.rows, dtype=np.int32)
        number_R = np.append(compiling.to_host(carried.number_R), new_R)
        prompt_R = number_R // sampling.group_size % len(prompts.lengths_P)
        request = student.asking(prompts, prompt_R, number_R[:, None], sampling)
        carried, sampled = Program(
            carrying.sample, spec, mesh, (model, tables, request, number_R, carried)
        ).start()
        rows, counts = compiling.to_host(sampled)
        batch = Batch(PromptPair(prompts, prompts), rows)
        read = Program(score.read, ScoreSpec(backend, packing), mesh, (model, tables, batch)).run()
        is_resumed_RT = rows.is_real_RT & (rows.extras["age"] < rows.extras["age"][:, :1])
        gaps_RT = np.abs(read.logprobs_RT - rows.logprobs_RT)
        gaps += gaps_RT[rows.is_real_RT].tolist()
        resumed += gaps_RT[is_resumed_RT].tolist()
        drafted += int(counts.drafted_tokens)
    result.record(drafted_tokens=drafted, resumed_tokens=len(resumed))
    result.require(bool(drafted and resumed), "No guess came true, or no response was carried.")
    result.at_most(
        small_step.MOST_GAP, sampler_gap=float(np.mean(gaps)), resumed_gap=float(np.mean(resumed))
    )
    # A few tokens that saw the wrong keys would not move the mean.
    result.at_most(4 * small_step.MOST_GAP, largest_gap=np.max(gaps))

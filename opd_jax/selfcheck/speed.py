"""Each phase is timed on one device with each kernel, on a slice of the 7B model.

The slice has a few layers and the same share of the vocabulary, so its shares of the device's
ceilings stand for the whole model's.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.config import schema
from opd_jax.models import decoding
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.models.mixer import Cursors
from opd_jax.ops import backends
from opd_jax.planning import counts, layout, roofline, shapes
from opd_jax.sampling import pages
from opd_jax.selfcheck import ceilings, phases, synthetic
from opd_jax.selfcheck.results import Check, Result, per_turn, timed
from opd_jax.step import optimizer
from opd_jax.types import Batch, PromptPair, Rows

_DTYPE = jnp.dtype(jnp.bfloat16)
_SLOTS, _PROMPT = 32, 128
# The share of the whole time that these checks leave for the recipe's step.
_LEAVES = 0.45


def checks(tiny: bool) -> list[Check]:
    """`auto` is the device's own kernel, and `plain` follows where that is another."""
    own = backends.for_sequences(_DTYPE, 128)
    decoders = {backends.for_pages(_DTYPE, False, 128): "auto"} | {"plain": "plain"}
    lengths = {"256": 256} if tiny else {f"{k}K": 1024 * k for k in (1, 4, 16)}
    runs = {
        f"token/{kernel}/{label}": functools.partial(_token, choice, length, tiny)
        for kernel, choice in decoders.items()
        for label, length in lengths.items()
    }
    for kernel, choice in ({own: "auto"} | {"plain": "plain"}).items():
        runs[f"passes/{kernel}"] = functools.partial(_passes, choice, tiny)
    return [Check(name, run, seconds=120, leaves=_LEAVES) for name, run in runs.items()]


def _slice(layers: int, tiny: bool) -> Architecture:
    if tiny:
        return shapes.from_sizes(1024, 128, 256, layers=1, heads=2, kv_heads=1)
    whole = shapes.QWEN_7B
    vocabulary = whole.vocabulary * layers // whole.layers // 128 * 128
    return dataclasses.replace(whole, pattern=whole.pattern[:layers], vocabulary=vocabulary)


def _token(choice: str, length: int, tiny: bool, result: Result) -> None:
    """Times a pass of the model with every slot at `length`, and with one there and the rest idle.

    The bandwidth counts the weights and the live positions, which is all that a pass has to read.
    """
    shape = _slice(4, tiny)
    model = synthetic.model(shape, synthetic.one_device(), _DTYPE, 0)

    sampling = schema.Sampling(max_new_tokens=length)

    @jax.jit
    def decode(model: Decoder, lengths_B: jax.Array, passes: int) -> jax.Array:
        with backends.choice(choice):
            kernel = backends.for_pages(_DTYPE, False, shape.head_width)
            is_token_V = jnp.ones(shape.vocabulary, bool)
            room = pages.room_for(sampling, _SLOTS, 0, 1, jax.default_backend(), _DTYPE, kernel)
            decoder = decoding.TokenDecoder(
                model, decoding.gathered_tables(model, _DTYPE), is_token_V, _DTYPE, room, [None]
            )
            free = pages.Owners(*[jnp.full(room.pages, _SLOTS)] * 2)
            owners, _ = pages.allocate(room, free, lengths_B > 0, lengths_B, lengths_B)
            lanes = Cursors(jnp.arange(_SLOTS), pages.of_slots(room, owners), lengths_B)

            def one_pass(_: jax.Array, last: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
                return decoder.decode(last[1], lanes, last[0].argmax(-1))

            first = jnp.eye(_SLOTS, shape.vocabulary), decoding.empty_cache(model, room)
            return jax.lax.fori_loop(0, passes, one_pass, first)[0]

    for name, live in (("all_live", _SLOTS), ("one_live", 1)):
        lengths_B = np.where(np.arange(_SLOTS) < live, length, 0).astype(np.int32)
        logits_BV, seconds = per_turn(functools.partial(decode, model, lengths_B), 33)
        result.require(np.isfinite(logits_BV).all(), f"With {name}, the logits are not finite.")
        read = counts.used_weights(shape) + counts.kept_bytes(shape, live * length, 0, 1, 1)
        share = _DTYPE.itemsize * read / seconds / ceilings.bandwidth(tiny).per_second
        result.record(**{f"{name}_ms": 1e3 * seconds, f"{name}_of_bandwidth": share})


def _passes(choice: Any, tiny: bool, result: Result) -> None:
    """Times scoring alone and with an update, at the cap. Rematerialising counts as no work."""
    shape, mesh, cap = _slice(2, tiny), synthetic.one_device(), 64 if tiny else 4096
    settings = schema.Settings(
        rollout=schema.Sampling(2, 4, cap),
        objective=schema.Objective("topk"),
        train=schema.Train(microbatch_tokens=2 * cap, remat=True),
        mesh=schema.Mesh(attention=choice),
        teacher=schema.Teacher("random"),
        precision=schema.Precision("bfloat16"),
    )
    model = synthetic.model(shape, mesh, jnp.float32, 0)
    state = optimizer.initial_state(model, mesh, settings.optimizer, False)
    learner = synthetic.learner(settings, mesh, state, synthetic.model(shape, mesh, _DTYPE, 1))
    ids_RT = np.random.default_rng(0).integers(shape.vocabulary, size=(8, cap))
    zeros_RT = np.zeros(ids_RT.shape, np.float32)
    own = synthetic.request(settings.rollout, _PROMPT).prompts
    rows = Rows.of(ids_RT.tolist(), 4, cap, ())._replace(logprobs_RT=zeros_RT, entropy_RT=zeros_RT)
    batch, seconds = Batch(PromptPair(own, own), rows), {}
    for _ in range(2):  # The first time compiles.
        _, seconds["score"] = timed(phases.scoring(learner, batch).start)
        (state, outputs), seconds["learn"] = timed(phases.learning(learner, batch).start)
        learner = dataclasses.replace(learner, state=state)
    result.require(np.all(outputs.updates.applied), "The loss or its gradient is not finite.")

    job = layout.job_for((shape, shape), jax.local_devices()[:1], settings, _PROMPT, np.inf)
    work = roofline.of_step(
        settings, job, (), *map(np.asarray, (own.lengths_P, rows.prompt_R, rows.lengths_R))
    )
    flops = {"score": work["score"].flops, "learn": work["score"].flops + work["update"].flops}
    for phase, taken in seconds.items():
        share = flops[phase] / taken / ceilings.flops(tiny).per_second
        result.record(**{f"{phase}_seconds": taken, f"{phase}_of_peak": share})

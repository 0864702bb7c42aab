"""Each phase is timed on one device with each kernel, on a slice of the 7B model.

The slice has a few layers and the same share of the vocabulary, so its shares of the device's
ceilings stand for the whole model's.
"""

import contextlib
import dataclasses
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.config import schema
from opd_jax.errors import first_line
from opd_jax.models.architecture import Architecture
from opd_jax.models.decoder import Decoder
from opd_jax.ops import attention, backends
from opd_jax.planning import footprint, layout, roofline, shapes
from opd_jax.sampling import sampler
from opd_jax.selfcheck import ceilings, phases, synthetic
from opd_jax.selfcheck.results import Check, Result, Skipped, per_turn, timed
from opd_jax.step import optimizer
from opd_jax.types import PromptPair, Rows

_DTYPE = jnp.dtype(jnp.bfloat16)
_SLOTS, _PROMPT = 32, 128
# The share of the whole time that these checks leave for the recipe's step.
_LEAVES = 0.45


def checks(tiny: bool) -> list[Check]:
    """`auto` is the device's own kernel, and `plain` follows where that is another."""
    own = backends.for_sequences(_DTYPE, 128)
    decoders = {"paged": "auto"} if backends.pages_the_cache(_DTYPE) else {}
    decoders |= {"live" if jax.default_backend() == "cpu" else "plain": "plain"}
    if own == "cudnn":
        decoders["cudnn"] = "cudnn"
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
    return dataclasses.replace(whole, layers=layers, vocabulary=vocabulary)


def _token(choice: str, length: int, tiny: bool, result: Result) -> None:
    """Times a pass of the model with every slot at `length`, and with one there and the rest idle.

    The bandwidth counts the weights and the live positions, which is all that a pass has to read.
    """
    shape = _slice(4, tiny)
    model = synthetic.model(shape, synthetic.one_device(), _DTYPE, 0)

    @jax.jit
    def decode(model: Decoder, positions_B: jax.Array, passes: int) -> jax.Array:
        with _decoding_by(choice):
            decoder = sampler.token_decoder(model, jnp.ones(shape.vocabulary, bool), _DTYPE)

            def one_pass(_: jax.Array, last: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
                return decoder.decode(last[1], last[0].argmax(-1), positions_B)

            first = jnp.eye(_SLOTS, shape.vocabulary), decoder.empty_cache(_SLOTS, length)
            return jax.lax.fori_loop(0, passes, one_pass, first)[0]

    for name, live in (("all_live", _SLOTS), ("one_live", 1)):
        positions_B = np.where(np.arange(_SLOTS) < live, length - 1, 0).astype(np.int32)
        try:
            logits_BV, seconds = per_turn(functools.partial(decode, model, positions_B), 33)
        except (RuntimeError, ValueError) as error:
            if choice == "cudnn":
                raise Skipped(f"cuDNN refuses it: {first_line(error)}.") from error
            raise
        result.require(np.isfinite(logits_BV).all(), f"With {name}, the logits are not finite.")
        read = roofline.all_weights(shape) + live * length * footprint.cache_width(shape)
        share = _DTYPE.itemsize * read / seconds / ceilings.bandwidth(tiny).per_second
        result.record(**{f"{name}_ms": 1e3 * seconds, f"{name}_of_bandwidth": share})


def _decoding_by(choice: str) -> contextlib.AbstractContextManager[Any]:
    """No run decodes with cuDNN. It replaces plain attention here, to show what it would gain."""
    if choice == "cudnn":
        return mock.patch.object(attention, "attend", _to_each_length)
    return backends.choice(choice)


def _to_each_length(
    queries_BTQH: jax.Array, keys_BNSH: jax.Array, values_BNSH: jax.Array, visible_BTS: jax.Array
) -> jax.Array:
    """Each key head is a row of its own, which spares the cache a transposition."""
    slots, kv_heads, length, width = keys_BNSH.shape
    rows = slots * kv_heads
    mixed = jax.nn.dot_product_attention(
        queries_BTQH.reshape(rows, 1, -1, width),
        keys_BNSH.reshape(rows, length, 1, width),
        values_BNSH.reshape(rows, length, 1, width),
        scale=1.0,
        key_value_seq_lengths=visible_BTS.sum((1, 2), jnp.int32).repeat(kv_heads),
        implementation="cudnn",
    )
    return mixed.reshape(queries_BTQH.shape)


def _passes(choice: Any, tiny: bool, result: Result) -> None:
    """Times scoring and an update of responses at the cap. Rematerialising counts as no work."""
    shape, mesh, cap = _slice(2, tiny), synthetic.one_device(), 64 if tiny else 4096
    settings = schema.Settings(
        rollout=schema.Sampling(2, 4, cap),
        objective=schema.Objective("topk"),
        train=schema.Train(microbatch_tokens=2 * cap, remat=True, length_buckets=1),
        mesh=schema.Mesh(attention=choice),
        teacher=schema.Teacher("random"),
        precision=schema.Precision("bfloat16"),
    )
    state = optimizer.initial_state(synthetic.model(shape, mesh, jnp.float32, 0), mesh, False)
    learner = synthetic.learner(settings, mesh, state, synthetic.model(shape, mesh, _DTYPE, 1))
    ids_RT = np.random.default_rng(0).integers(shape.vocabulary, size=(8, cap))
    zeros_RT, own = np.zeros(ids_RT.shape, np.float32), synthetic.request(2, _PROMPT).prompts
    rows = Rows.of(ids_RT.tolist(), 4, cap, ())._replace(logprobs_RT=zeros_RT, entropy_RT=zeros_RT)
    prompts, seconds = PromptPair(own, own), {}
    for _ in range(2):  # The first time compiles.
        scored, seconds["score"] = timed(phases.scoring(learner, prompts, rows).start)
        (state, outputs), seconds["update"] = timed(phases.updating(learner, prompts, scored).start)
        learner = dataclasses.replace(learner, state=state)
    result.require(np.all(outputs.updates.applied), "The loss or its gradient is not finite.")

    job = layout.job_for((shape, shape), jax.local_devices()[:1], settings, _PROMPT, np.inf)
    work = roofline.of_step(
        settings, job, (), *map(np.asarray, (own.lengths_P, rows.prompt_R, rows.lengths_R))
    )
    for phase, taken in seconds.items():
        share = work[phase].flops / taken / ceilings.flops(tiny).per_second
        result.record(**{f"{phase}_seconds": taken, f"{phase}_of_peak": share})

"""A small whole step runs as in training, and again in float32 with plain attention."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from opd_jax import sharding
from opd_jax.config import schema
from opd_jax.models.architecture import Architecture
from opd_jax.ops.backends import Backend
from opd_jax.planning import shapes
from opd_jax.sampling.generator import Generator
from opd_jax.selfcheck import chain, synthetic
from opd_jax.selfcheck.results import Check, Result, Skipped, relative_error
from opd_jax.sources import on_policy
from opd_jax.step import learn, optimizer
from opd_jax.types import Batch, PromptPair, Rows

_VOCABULARY, _PROMPT = 384, 21
STUDENT = shapes.from_sizes(_VOCABULARY, 256, 512, layers=2, heads=4, kv_heads=2, tied_head=True)
_TEACHER = shapes.from_sizes(_VOCABULARY, 384, 512, layers=2, heads=6, kv_heads=2)
_BFLOAT16, _FLOAT32 = schema.Precision("bfloat16"), schema.Precision("float32")
# Rounding gives this model 0.01 at most, and one position too few about 0.1.
MOST_GAP = 0.035


class _Step(NamedTuple):
    outputs: learn.StepOutputs
    gradients: list[np.ndarray]


def checks(tiny: bool) -> list[Check]:
    # Past 256 positions, a response crosses a page of the TPU's cache.
    cap = 24 if tiny else 300
    return [
        Check("step/sampler_gap", functools.partial(_sampler_gap, cap), seconds=150),
        Check("step/bfloat16", functools.partial(against_float32, STUDENT, cap), seconds=150),
        Check("step/sharded", functools.partial(_sharded, cap), seconds=150),
        Check("step/distribution", _distribution),
    ]


def settings_for(cap: int, k: int = _VOCABULARY) -> schema.Settings:
    """Uses both mesh axes, another tensor degree for decoding, and slots that share a cache.

    With a smaller K, bfloat16 would move tokens in and out of the support, and that difference
    would hide a fault of a tenth of the gradient.
    """
    devices = jax.device_count() // sharding.slice_count(jax.devices())
    tensor, prompts = 2 if devices % 4 == 0 else 1, max(4, jax.device_count() // 2)
    decoding_tensor = 2 if tensor == 1 and devices % 2 == 0 else 1
    return schema.Settings(
        rollout=schema.Sampling(
            prompts, 4, cap, slots=2 * prompts, cache_share=0.75, tensor=decoding_tensor
        ),
        objective=schema.Objective("topk", k=k),
        mesh=schema.Mesh(tensor=tensor),
        train=schema.Train(microbatch_tokens=2 * cap),
        optimizer=schema.Optimizer(clip_norm=0),
        teacher=schema.Teacher("random"),
        precision=_BFLOAT16,
    )


def _step(
    student: Architecture, settings: schema.Settings, mesh: Mesh, given: Rows | None
) -> _Step:
    """Samples its responses, unless they are given."""
    model = synthetic.model(student, mesh, jnp.float32, 0)
    state = optimizer.initial_state(model, mesh, settings.optimizer, False)
    teacher, sampling = synthetic.model(_TEACHER, mesh, jnp.bfloat16, 1), settings.rollout
    # With so many stop tokens, some responses end early and some reach the cap.
    learner = synthetic.learner(
        settings, mesh, state, teacher, _VOCABULARY // sampling.max_new_tokens
    )
    request = synthetic.request(sampling, _PROMPT)
    if given is None:
        spec = on_policy.FusedSpec(learner.student.spec(sampling), learner.spec)
        program = learner.program(on_policy.sample_and_learn, spec, request, request.prompts)
        state, (outputs, _) = program.start()
    else:
        batch = Batch(PromptPair(request.prompts, request.prompts), given)
        state, outputs = learner.program(learn.learn, learner.spec, batch).start()
    # After one update, Adam's first moment is the gradient times a constant.
    gradients = jax.jit(jax.tree.leaves, out_shardings=sharding.replicated(mesh))(state.adam.mu)
    return _Step(*jax.device_get((outputs, gradients)))


@functools.cache
def _as_in_training(student: Architecture, cap: int) -> _Step:
    settings = settings_for(cap)
    return _step(student, settings, sharding.make_mesh(settings.mesh, jax.devices()), None)


def _exact(student: Architecture, cap: int, is_sharded: bool, k: int = _VOCABULARY) -> _Step:
    settings = settings_for(cap, k)
    mesh = (
        sharding.make_mesh(settings.mesh, jax.devices()) if is_sharded else synthetic.one_device()
    )
    plain = dataclasses.replace(settings, mesh=schema.Mesh(attention="plain"), precision=_FLOAT32)
    return _step(student, plain, mesh, _as_in_training(student, cap).outputs.rows)


def _sampler_gap(cap: int, result: Result) -> None:
    _hold_gap(_as_in_training(STUDENT, cap), result)


def _hold_gap(step: _Step, result: Result) -> None:
    result.at_most(MOST_GAP, sampler_gap=float(step.outputs.updates.sampler_gap[0]))


def against_float32(student: Architecture, cap: int, result: Result) -> None:
    exact = _exact(student, cap, False)
    _hold_gap(exact, result)
    _compare(_as_in_training(student, cap), exact, result, loss=0.01, gradient=0.08)


def _sharded(cap: int, result: Result) -> None:
    if jax.device_count() == 1:
        raise Skipped("There is one device.")
    _compare(
        _exact(STUDENT, cap, True, k=32),
        _exact(STUDENT, cap, False, k=32),
        result,
        loss=2e-4,
        gradient=1e-2,
    )


def _compare(actual: _Step, expected: _Step, result: Result, loss: float, gradient: float) -> None:
    """The errors are relative, and the gradient's is that of its worst array."""
    losses = actual.outputs.updates.loss, expected.outputs.updates.loss
    result.at_most(loss, loss_error=relative_error(*losses))
    result.at_most(
        gradient,
        gradient_error=np.max([*map(relative_error, actual.gradients, expected.gradients)]),
    )


def _distribution(result: Result) -> None:
    """A model whose logits never change draws many tokens, of which enumeration gives the odds."""
    sampling = schema.Sampling(8, 8, 96, temperature=0.75, top_p=0.9, ignore_stop=True)
    shape = shapes.from_sizes(5000, 64, 64, layers=1, heads=1, kv_heads=1)
    # These are exact in bfloat16, and no two of the likely ones tie.
    logits_V = np.full(shape.vocabulary, -4.0)
    logits_V[np.linspace(0, shape.vocabulary - 1, 48).astype(int)] = 4 - np.arange(48) / 16
    # The final norm turns an embedding's 1 into 8.
    tables = chain.Weights(np.ones((shape.vocabulary, 1)), logits_V[:, None] / 8)
    mesh = sharding.make_mesh(schema.Mesh(), jax.devices())
    model = synthetic.model(shape, mesh, jnp.float32, 0, tables)
    backend = Backend.of(mesh, _BFLOAT16, "auto")
    generator = Generator(model, synthetic.tables(shape.vocabulary, mesh), backend, mesh, (0, 1))
    ids_RT = generator.program(sampling, synthetic.request(sampling, 2)).run().rows.ids_RT

    odds_V = np.exp(logits_V / sampling.temperature)
    likeliest_V = np.argsort(-odds_V)
    mass_V = np.cumsum(odds_V[likeliest_V]) / odds_V.sum()
    nucleus_K = likeliest_V[: np.searchsorted(mass_V, sampling.top_p) + 1]
    chances_K = odds_V[nucleus_K] / odds_V[nucleus_K].sum()
    counts_K = np.bincount(ids_RT.ravel(), minlength=shape.vocabulary)[nucleus_K]
    result.at_most(0, outside_top_p=ids_RT.size - counts_K.sum())

    # The rest are in standard deviations.
    expected_K, freedom = chances_K * ids_RT.size, len(nucleus_K) - 1
    chi_square = ((counts_K - expected_K) ** 2 / expected_K).sum()
    result.at_most(6, frequencies=(chi_square - freedom) / np.sqrt(2 * freedom))
    # A key that is used twice makes neighbours equal more often than chance does.
    chance = (chances_K**2).sum()
    for name, axis in (("equal_rows", 0), ("equal_positions", 1)):
        is_equal = np.diff(ids_RT, axis=axis) == 0
        result.at_most(6, **{name: abs(is_equal.mean() - chance) / np.sqrt(chance / is_equal.size)})

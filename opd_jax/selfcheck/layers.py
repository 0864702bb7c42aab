"""Windows, experts and Gated DeltaNet run as in training, against float64 or against each other."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opd_jax.models.architecture import Architecture, DeltaSizes, ExpertSizes, LayerKind
from opd_jax.ops import delta_rule
from opd_jax.ops.grouped import Groups
from opd_jax.selfcheck import small_step
from opd_jax.selfcheck.results import Check, Result, relative_error

# Relative to a whole array. Rounding gives about 0.005.
_MOST_ERROR = 0.03


def checks(tiny: bool) -> list[Check]:
    # Past 256 positions, a response crosses a page.
    step = functools.partial(
        small_step.against_float32, _mixed(12 if tiny else 260), 24 if tiny else 300
    )
    return [
        Check("layers/experts", _experts),
        Check("layers/delta_rule", _delta_rule),
        Check("layers/step", step, seconds=200),
    ]


def _mixed(window: int) -> Architecture:
    """Every token takes all experts, since rounding would otherwise change a few tokens' choice."""
    plain = small_step.STUDENT
    sliding = dataclasses.replace(plain.pattern[0], window=window, has_experts=True)
    return dataclasses.replace(
        plain,
        pattern=(LayerKind("delta_net"), sliding),
        heads=2,
        head_width=256,
        attention_gate=True,
        experts=ExpertSizes(count=4, active=4, width=128, shared_width=128),
        delta=DeltaSizes(key_heads=2, value_heads=4, key_width=128, value_width=128, taps=4),
    )


def _experts(result: Result) -> None:
    """One expert gets half of all choices, another none, and some choices go to no expert."""

    @jax.jit
    def both_ways(x_MD: Any, weight_EOD: Any, expert_MK: Any, upstream_MKO: Any) -> Any:
        groups = Groups.of(expert_MK, len(weight_EOD))
        result_MKO, backward = jax.vjp(
            lambda x, weight: groups.collect(groups.product(groups.spread(x), weight)),
            x_MD,
            weight_EOD,
        )
        return result_MKO, *backward(upstream_MKO)

    random, experts = np.random.default_rng(0), 16
    for name, tokens in {"few": 2, "decoding": 32, "pack": 600}.items():
        expert_MK = np.stack([np.zeros(tokens, int), random.integers(2, experts + 1, tokens)], 1)
        shapes = (tokens, 256), (experts, 128, 256), (tokens, 2, 128)
        rounded = [random.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
        x_MD, weight_EOD, upstream_MKO = (x.astype(float) for x in rounded)
        owns_MKE = np.eye(experts + 1)[expert_MK, :experts]
        einsum = functools.partial(np.einsum, optimize=True)
        expected = (
            einsum("mke,md,eod->mko", owns_MKE, x_MD, weight_EOD),
            einsum("mke,mko,eod->md", owns_MKE, upstream_MKO, weight_EOD),
            einsum("mke,mko,md->eod", owns_MKE, upstream_MKO, x_MD),
        )
        actual = both_ways(*rounded[:2], expert_MK, rounded[2])
        result.at_most(_MOST_ERROR, **{name: np.max([*map(relative_error, actual, expected)])})


def _delta_rule(result: Result) -> None:
    """Two responses continue one prompt. The decay is slow, so that a state outlasts its chunk."""
    random, prompt, lengths = np.random.default_rng(0), 150, (170, 90)
    total = prompt + sum(lengths)
    queries, keys = (
        x / np.linalg.norm(x, axis=-1, keepdims=True)
        for x in random.normal(size=(2, total, 2, 128))
    )
    rounded = (
        x.astype(jnp.bfloat16) for x in (queries, keys, random.normal(size=(total, 2, 2, 128)))
    )
    log_decay, rate = random.uniform(size=(2, total, 2, 2)).astype(np.float32)
    arrays: list[Any] = [*rounded, -0.02 * log_decay, rate]
    terms, ends_J = delta_rule.Terms(*arrays), prompt - 1 + np.cumsum((0, *lengths))
    positions_S = np.concatenate([np.arange(prompt), *(prompt + np.arange(n) for n in lengths)])
    last_S = np.repeat([total - 1, *ends_J[1:]], (prompt, *lengths))

    outputs, matrices = [], [np.zeros((2, 2, 128, 128))]
    for place, own in enumerate(zip(*(x.astype(float) for x in arrays), strict=True)):
        query, key, value, log_decay, rate = own
        before = prompt if positions_S[place] == prompt else place
        matrix = matrices[before] * np.exp(log_decay)[..., None, None]
        correction = rate[..., None] * (value - np.einsum("nk,ngkv->ngv", key, matrix))
        matrices.append(matrix + np.einsum("nk,ngv->ngkv", key, correction))
        outputs.append(np.einsum("nk,ngkv->ngv", query, matrices[-1]))
    mixed, ends = jax.jit(delta_rule.over_pack)(terms, positions_S, last_S, ends_J)
    result.at_most(
        _MOST_ERROR,
        outputs=relative_error(mixed, np.stack(outputs)),
        states=relative_error(ends, np.stack([matrices[end + 1] for end in ends_J])),
    )

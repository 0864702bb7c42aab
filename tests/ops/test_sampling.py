import functools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
import transformers

from opd_jax.ops import sampling

DRAWS = 20_000


def draw(logits, count, **settings):
    function = functools.partial(
        sampling.draw, **{"temperature": 1, "top_k": 0, "top_p": 1} | settings
    )
    keys = jax.random.split(jax.random.key(0), count)
    return jax.jit(function)(keys, np.tile(np.float32(logits), (count, 1)))


def exact_distribution(logits, temperature, top_k, top_p):
    scores = torch.tensor(logits)[None] / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    return transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 0.9), (0.7, 0, 0.8), (2, 0, 0.3), (2, 0, 1), (1, 5, 1), (1.5, 20, 0.7), (2, 2, 1)],
)
def test_frequencies_match_the_exact_distribution(temperature, top_k, top_p):
    logits = 1.5 * np.random.default_rng(0).normal(size=300)
    logits[::7] = -np.inf
    expected = exact_distribution(logits, temperature, top_k, top_p)

    ids = draw(logits, DRAWS, temperature=temperature, top_k=top_k, top_p=top_p).ids_B

    counts = np.bincount(ids, minlength=len(logits))
    np.testing.assert_array_equal(counts > 0, expected > 0)
    assert scipy.stats.chisquare(counts[counts > 0], DRAWS * expected[counts > 0]).pvalue > 1e-3


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 1e-9}, {"top_k": 1}])
def test_the_limits_are_greedy(settings):
    logits = np.random.default_rng(1).normal(size=1000)
    assert set(draw(logits, 50, **settings).ids_B.tolist()) == {logits.argmax()}


def test_equally_likely_tokens_stay_together():
    ids = draw(np.log([0.4, 0.25, 0.25, 0.1]), 500, top_p=0.5).ids_B
    assert set(ids.tolist()) == {0, 1, 2}


def test_logprobs_and_entropy_are_untruncated():
    logits = np.array([2.0, 1.0, -np.inf, 0.5, -1.0])
    drawn = draw(logits, 20, temperature=0.5, top_k=2, top_p=0.9)
    expected = scipy.special.softmax(logits / 0.5)
    np.testing.assert_allclose(drawn.logprobs_B, np.log(expected[drawn.ids_B]), rtol=1e-5)
    np.testing.assert_allclose(drawn.entropy_B, scipy.stats.entropy(expected), rtol=1e-5)


def test_a_broken_model_does_not_hang_the_sampler():
    ids = draw(np.full(200, np.nan), 4, top_p=0.9).ids_B
    assert ((ids >= 0) & (ids < 200)).all()

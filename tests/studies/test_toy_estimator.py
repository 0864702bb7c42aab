"""The toy study's mathematics against closed forms and float64 numpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opd_jax.studies.toy import study, training
from opd_jax.studies.toy.policy import Dense, initial_policy, sample_walks
from opd_jax.studies.toy.settings import Settings

SMALL = Settings(width=4, horizon=5, measured_walks=16384)
KEY = jax.random.key(0)
UNTRAINED = jax.jit(initial_policy, static_argnums=1)(KEY, SMALL)
sample = jax.jit(sample_walks, static_argnums=(3, 4))
gradients_of = jax.jit(training.microbatch_gradients, static_argnums=4)


def random_policy(seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f4"), UNTRAINED)


def drifting(mean):
    """`N(mean, 0.5)` in every state. The hidden layers are 0, so only the bias has a gradient."""
    zeros = jax.tree.map(np.zeros_like, UNTRAINED)
    return zeros._replace(
        output=Dense(zeros.output.weight, UNTRAINED.output.bias + jnp.array([mean, 0]))
    )


def reference_policy(policy, states):
    hidden = np.float64(states)
    for weight, bias in policy[:2]:
        hidden = np.tanh(hidden @ weight + bias)
    mean, raw = np.moveaxis(hidden @ policy.output.weight + policy.output.bias, -1, 0)
    return hidden, mean, 0.1 + np.logaddexp(0, raw), 1 / (1 + np.exp(-raw))


def test_the_network_has_about_4000_parameters():
    shapes = jax.eval_shape(lambda: initial_policy(KEY, Settings()))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == 4 * 60 + 61 * 60 + 61 * 2


@pytest.mark.parametrize(("task", "start"), [(0, 2), (1, -2)])
def test_a_state_holds_the_position_before_its_move(task, start):
    states, moves, positions = map(np.float64, sample(KEY, random_policy(1), task, 24, SMALL))
    np.testing.assert_allclose(positions, start + moves.cumsum(axis=1), atol=1e-5)
    expected = np.broadcast_arrays(2 * task - 1, (positions - moves) / 3, [-1, -0.5, 0, 0.5, 1])
    np.testing.assert_allclose(states, np.stack(expected, axis=-1), atol=1e-5)


@pytest.mark.parametrize("gamma", [0.0, 0.5, 1.0])
def test_gradients_and_their_variance_match_equation_3_by_hand(gamma):
    student, teacher = random_policy(1), random_policy(2)
    walks = sample(KEY, student, 0, 24, SMALL)
    hidden, mean, sigma, sigma_slope = reference_policy(student, walks.states_NT3)
    _, teacher_mean, teacher_sigma, _ = reference_policy(teacher, walks.states_NT3)
    moves = np.float64(walks.moves_NT)
    z, teacher_z = (moves - mean) / sigma, (moves - teacher_mean) / teacher_sigma
    ratios = np.log(teacher_sigma / sigma) + (teacher_z**2 - z**2) / 2
    returns = ratios @ [[gamma ** (u - t) if u >= t else 0 for t in range(5)] for u in range(5)]
    scores = np.stack([z / sigma, (z**2 - 1) / sigma * sigma_slope], axis=-1)
    inputs = np.concatenate([hidden, np.ones((24, 5, 1))], axis=-1)
    expected = np.einsum("nt,nti,nto->nio", returns, inputs, scores).reshape(3, 8, 5, 2).mean(1)

    gradients = gradients_of(student, teacher, walks, gamma, SMALL)

    np.testing.assert_allclose(gradients.output.weight, expected[:, :-1], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(gradients.output.bias, expected[:, -1], rtol=1e-3, atol=1e-4)
    variance = ((expected - expected.mean(axis=0)) ** 2).sum() / 2
    np.testing.assert_allclose(training.output_variance(gradients), variance, rtol=1e-4)


def test_variance_of_independent_steps_matches_its_closed_form():
    """Means one sigma apart: `r = 1/2 + z`, and the scores are `2z` and `2c (z^2 - 1)`."""
    c_squared = (1 - np.exp(-0.4)) ** 2  # The slope of softplus where it equals 0.4.
    own_step = 4 * (1 / 4 + 2) + 4 * c_squared * (2 / 4 + 10)
    score_squared = 4 + 8 * c_squared
    horizon = SMALL.horizon
    later = np.arange(horizon)
    # Later rewards have mean n/2 and variance n, and their mean correlates with the step's own.
    from_later = (later**2 / 4 + later + later / 2) * score_squared
    expected = np.array([horizon * own_step, horizon * own_step + from_later.sum()]) / 8

    noise = study.noise(KEY, drifting(0.0), drifting(-0.5), 0, SMALL)

    np.testing.assert_allclose(noise.variances, expected, rtol=0.08)
    np.testing.assert_allclose(noise.kl, 0.5, rtol=1e-3)


def test_behaviour_of_a_steady_walk_matches_the_normal_distribution():
    measured = study.behaviour(KEY, drifting(1.0), drifting(0.0), 1, SMALL)
    # Five steps of N(1, 0.5) from -2 are centred on the target.
    np.testing.assert_allclose(measured.distance, 0.5 * np.sqrt(5 * 2 / np.pi), rtol=0.02)
    np.testing.assert_allclose(measured.kl, 2, rtol=1e-3)
    centres = (study.POSITION_EDGES[1:] + study.POSITION_EDGES[:-1]) / 2
    np.testing.assert_allclose(measured.visits_TX @ centres, [-1, 0, 1, 2, 3], atol=0.05)


def test_the_slope_of_a_power_law_is_its_exponent():
    horizons = np.array([5, 10, 40, 50])
    assert study.log_log_slope(horizons, 7 * horizons**2.5) == pytest.approx(2.5)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import opd_jax
from opd_jax.objectives import weighting


def kl(student, teacher, k=32):
    return opd_jax.token_loss("topk", student_logits=student, teacher_logits=teacher, k=k)


@pytest.mark.parametrize("extreme", [-np.inf, -100.0, 100.0])
@pytest.mark.parametrize("side", [0, 1])
def test_extreme_logits_give_a_finite_loss_and_gradient(extreme, side):
    logits = [jnp.array([0.3, 0.0, -0.2]), jnp.array([0.1, 0.5, 0.0])]
    logits[side] = logits[side].at[1].set(extreme)
    value, gradient = jax.value_and_grad(kl)(*logits)
    assert 0 < value < 1e4
    assert np.isfinite(gradient).all()


def test_a_student_that_forbids_the_whole_support_stays_finite():
    value, gradient = jax.value_and_grad(kl)(jnp.array([0, *[-jnp.inf] * 3]), jnp.arange(4.0), 3)
    assert np.isfinite([value, *gradient]).all()


def test_nearly_equal_bfloat16_models_are_compared_in_float32():
    rng = np.random.default_rng(0)
    student = jnp.asarray(5 * rng.normal(size=(2000, 32)), jnp.bfloat16)
    teacher = student.at[:, 0].multiply(1.01)
    log_p, log_q = (scipy.special.log_softmax(np.float64(x), axis=-1) for x in (student, teacher))

    losses = kl(student, teacher)

    assert losses.dtype == jnp.float32
    assert losses.min() >= 0
    np.testing.assert_allclose(losses, (np.exp(log_p) * (log_p - log_q)).sum(-1), atol=1e-6)


def test_descent_settles_at_the_teacher_renormalised_on_the_support():
    teacher = jnp.array([1.0, 0.2, -0.5, -0.6])
    student = jax.lax.fori_loop(
        0, 500, lambda _, logits: logits - jax.grad(kl)(logits, teacher, 3), jnp.zeros(4)
    )
    expected = scipy.special.softmax(np.array(teacher[:3]))
    np.testing.assert_allclose(jax.nn.softmax(student[:3]), expected, atol=1e-5)
    # But for rounding, since this form normalises the whole vocabulary first.
    assert student[3] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("reduction", "expected"), [("token", 9 / 3), ("sequence", (2 + 5) / 2)])
def test_masked_positions_leave_numerator_and_denominator(reduction, expected):
    losses = np.array([[1.0, 3.0, 99.0], [99.0, 5.0, 99.0], [99.0, 99.0, 99.0]])
    weights = weighting.token_weights(jnp.asarray(losses < 99), reduction, len(losses))
    assert (weights * losses).sum() == pytest.approx(expected)

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from opd_jax.objectives import inputs
from opd_jax.objectives import weighting
from tests import tiny


def kl(student, teacher, valid=True):
    return inputs.reverse_kl(student_logits=student, teacher_logits=teacher, valid=valid)


@pytest.mark.parametrize("case", [{"name": "reverse_kl"}, {"name": "topk", "support": "teacher"}])
def test_matches_the_reference_values(case):
    values = json.loads(tiny.shared_file("data/objective_values.json").read_text())
    expected = next(
        c for c in values["cases"] if case.items() <= c.items() and not c.get("add_sampled")
    )
    student, teacher = np.array(values["student_logits"]), np.array(values["teacher_logits"])
    ranks = np.argsort(-teacher, kind="stable").argsort()
    valid = ranks < expected.get("k", teacher.shape[1])

    np.testing.assert_allclose(kl(student, teacher, valid), expected["loss"], atol=2e-6)
    gradient = jax.grad(lambda logits: kl(logits, teacher, valid).sum())(student)
    np.testing.assert_allclose(gradient, expected["grad"], atol=2e-6)


@pytest.mark.parametrize("extreme", [-np.inf, -100.0, 100.0])
@pytest.mark.parametrize("side", [0, 1])
def test_extreme_logits_give_a_finite_loss_and_gradient(extreme, side):
    logits = [jnp.array([0.3, 0.0, -0.2]), jnp.array([0.1, 0.5, 0.0])]
    logits[side] = logits[side].at[1].set(extreme)
    value, gradient = jax.value_and_grad(kl)(*logits)
    assert 0 < value < 1e4
    assert np.isfinite(gradient).all()


def test_a_student_that_forbids_the_whole_support_stays_finite():
    value, gradient = jax.value_and_grad(kl)(jnp.full(3, -jnp.inf), jnp.arange(3.0))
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
    teacher, valid = jnp.array([1.0, 0.2, -0.5, 3.0]), jnp.array([True, True, True, False])
    student = jax.lax.fori_loop(
        0, 500, lambda _, logits: logits - jax.grad(kl)(logits, teacher, valid), jnp.zeros(4)
    )
    expected = scipy.special.softmax(np.array(teacher[:3]))
    np.testing.assert_allclose(jax.nn.softmax(student[:3]), expected, atol=1e-5)
    assert student[3] == 0


@pytest.mark.parametrize(("reduction", "expected"), [("token", 9 / 3), ("sequence", (2 + 5) / 2)])
def test_masked_positions_leave_numerator_and_denominator(reduction, expected):
    losses = np.array([[1.0, 3.0, 99.0], [99.0, 5.0, 99.0], [99.0, 99.0, 99.0]])
    weights = weighting.token_weights(jnp.asarray(losses < 99), reduction)
    assert (weights * losses).sum() == pytest.approx(expected)

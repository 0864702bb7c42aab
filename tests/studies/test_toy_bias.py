"""The bias of a discounted gradient."""

import jax
import numpy as np

from opd_jax.studies.toy import bias, policy, study, training
from tests.studies.test_toy_command import SMALL


def test_errors_of_known_gradients():
    unbiased_MP = np.array([[1.0, 0.0], [3.0, 0.0]])
    halved, turned = unbiased_MP / 2, np.array([[0.0, 2.0], [0.0, 2.0]])
    errors = bias.compare(np.array([unbiased_MP, halved, turned]), unbiased_MP, SMALL)
    np.testing.assert_allclose(errors.bias, [0, 0.5, 2**0.5])
    np.testing.assert_allclose(errors.angle, [0, 0, 90])
    # A variance of 2 across micro-batches, 4 of them in a batch, and a mean of length 2.
    np.testing.assert_allclose(errors.noise, [0.5**0.5 / 2, 0.5**0.5 / 2, 0])


def test_only_a_discount_below_1_is_biased():
    errors = bias.measure(SMALL)
    assert errors.bias.shape == (len(SMALL.seeds), 2, len(SMALL.gammas))
    np.testing.assert_allclose(errors.bias[..., 1], 0, atol=1e-5)
    assert errors.bias[..., 0].min() > 0.01

    # The last seed's last task, from the estimator itself.
    teachers, student, _, key = study.start(SMALL.seeds[-1], SMALL)

    @jax.jit
    def mean(gamma):
        own = policy.sample_walks(jax.random.fold_in(key, 1), student, 1, 256, SMALL)
        output = training.microbatch_gradients(student, teachers[1], own, gamma, SMALL).output
        return output.weight.mean(axis=0), output.bias.mean(axis=0)

    token_level, whole = (np.append(*mean(gamma)) for gamma in (0.0, 1.0))
    expected = np.linalg.norm(token_level - whole) / np.linalg.norm(whole)
    np.testing.assert_allclose(errors.bias[-1, 1, 0], expected, rtol=1e-3)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.maths.distributions import Categorical, Gaussian

DRAWS = 40_000


def test_categorical():
    probs = np.array([0.1, 0.6, 0.3])
    pi = Categorical(jnp.tile(np.log(probs) + 4, (DRAWS, 1)))
    actions = pi.sample(jax.random.key(0))
    np.testing.assert_allclose(np.bincount(actions) / DRAWS, probs, atol=0.01)
    np.testing.assert_allclose(pi.log_prob(actions), np.log(probs)[actions], rtol=1e-5)
    np.testing.assert_allclose(pi.entropy(), stats.entropy(probs), rtol=1e-5)
    assert (pi.mode() == 1).all()


def test_gaussian():
    mean, std = np.array([1.0, -2.0]), np.array([0.5, 3.0])
    pi = Gaussian(jnp.tile(mean, (DRAWS, 1)), jnp.tile(np.log(std), (DRAWS, 1)))
    reference = stats.multivariate_normal(mean, np.diag(std**2))
    actions = np.asarray(pi.sample(jax.random.key(0)))
    np.testing.assert_allclose(actions.mean(axis=0), mean, atol=0.05)
    np.testing.assert_allclose(actions.std(axis=0), std, rtol=0.02)
    np.testing.assert_allclose(pi.log_prob(actions), reference.logpdf(actions), rtol=1e-5)
    np.testing.assert_allclose(pi.entropy(), reference.entropy(), rtol=1e-5)
    assert (np.asarray(pi.mode()) == mean).all()


def test_kl_divergences_by_hand():
    p, q = Categorical(np.log([0.5, 0.5])), Categorical(np.log([0.9, 0.1]) + 3)
    assert p.kl(q) == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(5), rel=1e-5)
    p, q = Gaussian(np.array([0.0, 1]), np.zeros(2)), Gaussian(np.ones(2), np.log([2.0, 1]))
    assert p.kl(q) == pytest.approx(np.log(2) + (1 + 1) / 8 - 0.5, rel=1e-5)

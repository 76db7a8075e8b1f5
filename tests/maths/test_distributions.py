import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.core import Hybrid
from jaxrl.maths.distributions import Categorical, Gaussian, distribution
from jaxrl.spaces.choices import random_actions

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


def test_a_masked_mix_is_the_product_of_its_parts_over_their_legal_choices():
    space, mask = Hybrid((2, 3), 1), np.tile([True, True, True, False, True], (DRAWS, 1))
    weights, others = np.array([1.0, 3, 2, 50, 8]), np.array([1.0, 1, 1, 7, 1])
    pi, other = (
        distribution(space, np.tile([*np.log(x), mean], (DRAWS, 1)), np.log(0.5), mask)
        for x, mean in ((weights, 1.0), (others, 0.0))
    )
    first, second, normal = np.array([0.25, 0.75]), np.array([0.2, 0, 0.8]), stats.norm(1, 0.5)
    actions = np.asarray(pi.sample(jax.random.key(0)))
    one, two = actions[:, :2].astype(int).T
    pairs = np.bincount(3 * one + two).reshape(2, 3) / DRAWS
    np.testing.assert_allclose(pairs, np.outer(first, second), atol=0.01)
    expected = np.log(first[one] * second[two]) + normal.logpdf(actions[:, 2])
    np.testing.assert_allclose(pi.log_prob(actions), expected, atol=1e-5)
    entropy = stats.entropy(first) + stats.entropy(second) + normal.entropy()
    np.testing.assert_allclose(pi.entropy(), entropy, rtol=1e-5)
    kl = stats.entropy(first, [0.5, 0.5]) + stats.entropy(second, [0.5, 0, 0.5]) + 2
    np.testing.assert_allclose(pi.kl(other), kl, rtol=1e-5)
    assert pi.mode()[0].tolist() == [1, 2, 1]

    uniform = np.asarray(random_actions(space, DRAWS, jax.random.key(0), mask))
    pairs = np.bincount((3 * uniform[:, 0] + uniform[:, 1]).astype(int)) / DRAWS
    np.testing.assert_allclose(pairs, [0.25, 0, 0.25] * 2, atol=0.01)
    assert stats.kstest(uniform[:, 2], stats.uniform(-1, 2).cdf).statistic < 0.01

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.maths import trust_region
from jaxrl.maths.distributions import Categorical, Gaussian
from jaxrl.ops import layers, xla_convolution

RNG = np.random.default_rng(0)


def with_the_kernel(x, kernel, stride):
    return layers.convolution(x, kernel, jnp.zeros(1), stride)


@pytest.mark.parametrize("ours", [with_the_kernel, xla_convolution.on_cpu])
@pytest.mark.parametrize("kind", ["categorical", "gaussian"])
def test_the_fisher_product_is_the_hessian_of_the_mean_kl_through_a_convolution(kind, ours):
    images, mask = RNG.normal(size=(6, 4, 4, 1)).astype("f"), np.arange(6) != 2
    params, vector = RNG.normal(size=(2, 4)).astype("f")

    def policy(params, convolve=ours):
        x = jnp.tanh(convolve(images, params.reshape(2, 2, 1, 1), 2)).reshape(6, 4)
        return Categorical(x) if kind == "categorical" else Gaussian(x[:, :2], x[:, 2:])

    def mean_kl(new):
        return policy(params).kl(policy(new, xla_convolution.plain))[mask].mean()

    found = jax.jit(lambda v: trust_region.fisher_product(policy, params, mask)(v))(vector)
    np.testing.assert_allclose(found, jax.jit(jax.hessian(mean_kl))(params) @ vector, atol=1e-5)


def test_conjugate_gradient_solves_the_system_and_survives_a_vanished_residual():
    root = RNG.normal(size=(5, 5)).astype("f")
    matrix, b = jnp.array(root @ root.T + np.eye(5)), jnp.arange(5.0)
    solve = jax.jit(lambda b: trust_region.conjugate_gradient(matrix.__matmul__, b, 200))
    np.testing.assert_allclose(solve(b), np.linalg.solve(matrix, b), atol=1e-4)
    assert not solve(0 * b).any()
    step = trust_region.longest_step(matrix.__matmul__, b, 0.01)
    assert step @ matrix @ step / 2 == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("judge", "fraction"),
    [
        (lambda s: (s, s / 2), 1),
        (lambda s: (s, 3 * s), 0.25),
        (lambda s: (0.2 - s, 0 * s), 0.125),
        (lambda s: (s, jnp.where(s > 0.6, jnp.nan, 0)), 0.5),
        (lambda s: (0.1 - s, 0 * s), 0),
        (lambda s: (0 * s, 0 * s), 0),
    ],
    ids=["at once", "too far", "no gain", "nan", "out of tries", "flat"],
)
def test_the_line_search_takes_the_longest_good_step_or_none(judge, fraction):
    found = trust_region.line_search(judge, jnp.ones(()), max_kl=1.0, shrink=0.5, tries=4)
    assert found.step == found.fraction == fraction and found.kl <= 1

import jax
import numpy as np
import pytest

from jaxrl.maths.optimisation import (
    mean_gradient,
    shuffled_minibatches,
)
from jaxrl.maths.schedules import adapt_to_kl


@pytest.mark.parametrize(("size", "width"), [(8, 3), (67, 3), (192, 4096)])
def test_the_gradient_is_that_of_the_masked_mean_and_the_loss_sees_every_row(size, width):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(size, width)).astype("f"), rng.normal(size=width).astype("f") / width
    mask = np.arange(size) % 5 > np.arange(size) // 80

    def loss(w, x):
        assert len(x) == size
        return (x @ w) ** 2, {"first": x[:, 0]}

    gradient, metrics = jax.jit(mean_gradient, static_argnums=0)(loss, w, x, mask)
    np.testing.assert_allclose(gradient, 2 * (x[mask] @ w) @ x[mask] / mask.sum(), atol=1e-5)
    np.testing.assert_allclose(metrics["first"], x[mask, 0].mean(), atol=1e-6)


def test_minibatches_hold_every_sample_once():
    rows = np.asarray(shuffled_minibatches(jax.random.key(0), 24, 4))
    assert rows.shape == (4, 6)
    assert sorted(rows.ravel()) == list(range(24)) != list(rows.ravel())


@pytest.mark.parametrize("size", [1, 1024, 2048, 300_000], ids="{} samples".format)
def test_the_shuffle_is_that_of_jax_even_where_its_draws_tie(size):
    keys = jax.random.split(jax.random.key(3), 2)
    ours = jax.jit(jax.vmap(lambda key: shuffled_minibatches(key, size, 1)[0]))(keys)
    np.testing.assert_array_equal(ours, [jax.random.permutation(key, size) for key in keys])


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [(3, 0.03, 2), (3, 0.01, 3), (3, 0.004, 4.5), (9, 0.0, 10), (0.012, 1.0, 0.01)],
)
def test_the_adaptive_rate(rate, kl, expected):
    assert adapt_to_kl(rate, kl, target=0.01, initial_rate=1.0) == pytest.approx(expected)

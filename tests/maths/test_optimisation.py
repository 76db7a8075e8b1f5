import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.maths.optimisation import (
    adam,
    descend,
    mean_gradient,
    rmsprop,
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


@pytest.mark.parametrize("flat_size", [0, 2], ids=["by leaf", "flat"])
def test_adam_follows_the_paper_after_clipping_the_global_norm(flat_size, monkeypatch):
    monkeypatch.setattr("jaxrl.ops.packing.MOST", flat_size)
    params, expected = {"a": jnp.zeros(1), "b": jnp.zeros(1)}, np.zeros(2)
    optimiser, m, v = adam(max_gradient_norm=1.0, epsilon=1e-2), 0, 0
    state = optimiser.init(params)
    for t, g in enumerate(np.array([[3.0, 4.0], [0.1, -0.2], [-6.0, 8.0]], "f"), start=1):
        direction, state = optimiser.update({"a": g[:1], "b": g[1:]}, state)
        params = descend(params, direction, 0.1)
        g = g / max(np.linalg.norm(g), 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        expected -= 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-2)
    np.testing.assert_allclose([params["a"][0], params["b"][0]], expected, rtol=1e-4)


@pytest.mark.parametrize("centred", [False, True])
def test_rmsprop_follows_graves(centred):
    optimiser, mean, square = rmsprop(None, epsilon=0.01, decay=0.95, centred=centred), 0, 0
    state = optimiser.init(jnp.zeros(2))
    for g in np.array([[3.0, 4.0], [0.1, -0.2], [-6.0, 8.0]], "f"):
        direction, state = optimiser.update(g, state)
        mean, square = 0.95 * mean + 0.05 * g, 0.95 * square + 0.05 * g**2
        np.testing.assert_allclose(direction, g / np.sqrt(square - centred * mean**2 + 0.01), 1e-5)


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

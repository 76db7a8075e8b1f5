"""The forms that particular devices give to XLA, against the plain ones."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.maths.statistics import Moments
from jaxrl.ops import linalg, sums, switch, xla_convolution
from jaxrl.ops.pooling import max_pool


@pytest.mark.parametrize(
    ("height", "width", "size", "stride", "chunk_bytes"),
    [(20, 20, 8, 4, 1), (23, 18, 8, 4, 10**9), (9, 12, 4, 2, 1), (7, 5, 3, 1, 10**9)],
)
def test_the_convolution_has_the_same_first_and_second_derivatives(
    height, width, size, stride, chunk_bytes, monkeypatch
):
    monkeypatch.setattr(xla_convolution, "CHUNK_BYTES", chunk_bytes)
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(4, height, width, 3)), rng.normal(size=(size, size, 3, 20)) / size

    def results(convolve):
        def derivatives(*inputs):
            first = jax.grad(lambda *x: jnp.sin(convolve(*x, stride)).mean(0).sum(), (0, 1))
            found, pull_back = jax.vjp(first, *inputs)
            return convolve(*inputs, stride), found, pull_back(jax.tree.map(jnp.cos, found))

        return jax.jit(derivatives)(x.astype("f"), kernel.astype("f"))

    found = results(xla_convolution.on_cpu)
    chex.assert_trees_all_close(found, results(xla_convolution.plain), atol=2e-3, rtol=1e-4)
    window = x[1, stride : stride + size, :size]
    np.testing.assert_allclose(found[0][1, 1, 0], np.tensordot(window, kernel, 3), atol=1e-4)


@pytest.mark.parametrize("width", [3, sums.WIDE])
def test_the_moments_of_bytes_are_those_of_their_floats_and_a_still_pixel_has_no_variance(width):
    pixels = np.random.default_rng(0).integers(256, size=(500, width), dtype=np.uint8)
    pixels[:, 0], mask = 87, np.arange(500) % 7 > 0
    moments = Moments.empty((width,)).update(pixels, mask, scale=1 / 255)
    np.testing.assert_allclose(moments.mean, pixels[mask].mean(0) / 255, rtol=1e-6)
    np.testing.assert_allclose(moments.variance, pixels[mask].var(0) / 255**2, 1e-5, 1e-14)


@pytest.mark.parametrize("shape", [(7, 8), (1, 2)])
def test_repeatable_max_pooling_has_the_same_gradient_even_among_equals(shape, monkeypatch):
    x = np.random.default_rng(0).integers(-3, 0, (2, *shape, 3)).astype("f")

    def pooled():
        function = jax.jit(jax.value_and_grad(lambda x: jnp.sin(max_pool(x, 3, 2).cumsum()).sum()))
        return function(x), "select_and_scatter" in function.lower(x).as_text()

    repeatable, still_scatters = pooled()
    monkeypatch.setattr(switch, "platform", lambda: "tpu")
    plain, scatters = pooled()
    assert scatters and not still_scatters
    chex.assert_trees_all_close(repeatable, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (linalg.eigh, jnp.linalg.eigh),
        (lambda x: linalg.solve(x, x[0]), lambda x: jnp.linalg.solve(x, x[0])),
        (
            lambda x: linalg.orthogonal(jax.random.key(x[0, 0].astype(int)), (5, 5), 2.0),
            lambda x: jax.nn.initializers.orthogonal(2.0)(
                jax.random.key(x[0, 0].astype(int)), (5, 5)
            ),
        ),
    ],
)
def test_a_cpu_never_factorises_a_batch_of_matrices_at_once(ours, plain):
    x = np.random.default_rng(0).normal(size=(3, 2, 5, 5)).astype("f")
    x = x @ x.mT + np.eye(5, dtype="f")
    ours, plain = (jax.jit(jax.vmap(jax.vmap(f))) for f in (ours, plain))

    def is_batched(function):
        calls = re.findall("@lapack.*", function.lower(x).as_text())
        assert calls
        return any("x5x5xf32" in call for call in calls)

    assert is_batched(plain) and not is_batched(ours)
    chex.assert_trees_all_close(ours(x), plain(x), atol=1e-4)

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.maths.statistics import Moments, masked_mean, standardise

update = jax.jit(Moments.update)


@given(st.integers(0, 1000), st.sampled_from([0.0, 1000.0]))
def test_running_moments_equal_those_of_all_unmasked_samples(seed, shift):
    rng = np.random.default_rng(seed)
    data = (rng.normal(size=(4, 5, 3, 2)) + np.arange(4)[:, None, None, None] + shift).astype("f")
    mask = rng.random((4, 5, 3)) < 0.7
    mask[seed % 4] = False
    moments = Moments.empty((2,))
    for x, keep in zip(data, mask, strict=True):
        moments = update(moments, x, keep)
    assert moments.count == mask.sum()
    np.testing.assert_allclose(moments.mean, data[mask].mean(0, np.float64), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(moments.variance, data[mask].var(0, np.float64), rtol=1e-3)


def test_standardising_ignores_masked_rows():
    x, mask = jnp.array([1.0, 3.0, 1e6]), jnp.array([True, True, False])
    np.testing.assert_allclose(standardise(x, mask)[:2], [-1, 1], rtol=1e-6)


def test_an_empty_or_constant_batch_stays_finite():
    nothing = jnp.zeros(3, bool)
    assert masked_mean(jnp.ones(3), nothing) == 0
    assert (standardise(jnp.ones(3), ~nothing) == 0).all()
    assert jnp.isfinite(standardise(jnp.ones(3), nothing)).all()

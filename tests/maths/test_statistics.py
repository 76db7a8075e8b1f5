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


def test_the_size_of_a_rare_number_by_hand():
    # Mean 0.5, variance 4.75, deviation (19 x 0.5 + 9.5) / 20 = 0.95, so the ratio is 5.
    x = jnp.zeros(20).at[3].set(10)
    moments = update(Moments.empty(with_deviation=True), x)
    np.testing.assert_allclose(moments.size, 5 * np.sqrt(2 / np.pi), rtol=1e-6)
    np.testing.assert_allclose(moments.denormalise(moments.normalise(x)), x, atol=1e-6)
    # As many zeros again lie 0.25 from the new mean.
    np.testing.assert_allclose(update(moments, 0 * x).deviation, (0.95 + 0.25) / 2, rtol=1e-6)


@given(st.sampled_from([0.01, 1.0, 1e4]), st.sampled_from([0.02, 0.002]))
def test_a_size_ignores_units_and_rarity_and_is_the_std_of_an_ordinary_number(unit, chance):
    rng, shape = np.random.default_rng(0), (50, 2000)
    columns = rng.random(shape) < chance, rng.normal(7, 1, shape), rng.random(shape), np.ones(shape)
    moments = Moments.empty((4,), with_deviation=True)
    for x in unit * np.stack(columns, axis=-1, dtype="f"):
        moments = update(moments, x)
    np.testing.assert_allclose(moments.size[:3] / unit, [0.4, 1, 12**-0.5], rtol=0.05)
    assert abs(moments.normalise(jnp.full(4, unit))[3]) < 1.01  # a constant is not blown up

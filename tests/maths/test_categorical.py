import jax
import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.maths.categorical import Support


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.0, 1.0, [0.1, 0.2, 0.7]),  # every atom lands on one, and none loses its mass
        (0.25, 0.5, [0.025, 0.075 + 0.15 + 0.175, 0.05 + 0.525]),  # to -0.25, 0.25 and 0.75
        (-0.4, 0.0, [0.4, 0.6, 0.0]),  # an ending
        (1.5, 1.0, [0.0, 0.05, 0.95]),  # clipped above
        (-9.0, 0.9, [1.0, 0.0, 0.0]),  # and below
    ],
)
def test_the_projection_on_worked_examples(monkeypatch, platform, reward, discount, expected):
    monkeypatch.setattr("jaxrl.ops.switch.platform", lambda: platform)
    found = Support(atoms=3, low=-1.0, high=1.0).backup(
        reward, discount, np.log(np.float32([0.1, 0.2, 0.7]))
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_projection_keeps_the_mean_within_the_support():
    support, rng = Support(), np.random.default_rng(0)
    logits, reward = rng.normal(size=(20, 51)).astype("f"), rng.uniform(-1, 1, 20).astype("f")
    target = jax.vmap(support.backup, (0, None, 0))(reward, 0.9, logits)
    np.testing.assert_allclose(target.sum(axis=1), 1, atol=1e-5)
    expected = reward + 0.9 * support.mean(logits)
    np.testing.assert_allclose(target @ support.values, expected, atol=1e-5)


@pytest.mark.parametrize("fields", [{"atoms": 1}, {"low": 10.0}, {"high": float("nan")}])
def test_an_empty_support_is_refused(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Support(**fields)

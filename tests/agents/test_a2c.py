import jax
import numpy as np
import pytest

from experiments import a2c_control
from jaxrl import InputError, evaluate
from jaxrl.agents.a2c import A2C, A2CConfig, IMPALAConfig, Sample
from jaxrl.core import Box, Discrete, Spec
from jaxrl.maths.distributions import Categorical
from jaxrl.maths.returns import Transitions
from jaxrl.maths.statistics import Moments

SPEC = Spec(Box((4,)), Discrete(2), 4)


class Tabular(A2C):
    """The parameters are each step's logits and value."""

    def forward(self, params, seen):
        return Categorical(params[0]), params[1], {}


@pytest.mark.parametrize("kind", [A2CConfig, IMPALAConfig])
def test_the_gradient_equals_a_plain_loop_with_fixed_targets(kind):
    rng = np.random.default_rng(0)
    logits, value = rng.normal(size=(1, 5, 2)).astype("f"), rng.normal(size=(1, 5)).astype("f")
    action, reward, old = rng.integers(2, size=(1, 4)), rng.normal(size=(1, 4)), rng.random((1, 4))
    yes = np.ones((1, 4), bool)
    sample = Sample(None, action, np.log(old), Transitions(yes, reward, 0.9 * yes, yes))
    agent = Tabular(SPEC, None, kind(value_weight=0.3, entropy_weight=0.05))
    scale = Moments(*np.float32([1, 10, 4]))
    found = jax.jit(jax.grad(lambda p: agent.loss(p, sample, scale)[0].sum()))((logits, value))

    values = 10 + 2 * value[0]
    target = values[4]
    for t in reversed(range(4)):
        probs = np.exp(logits[0, t]) / np.exp(logits[0, t]).sum()
        rho = min(probs[action[0, t]] / old[0, t], 1) if kind is IMPALAConfig else 1
        advantage = rho * (reward[0, t] + 0.9 * target - values[t])
        target = values[t] + advantage
        entropy_slope = -probs * (np.log(probs) - probs @ np.log(probs))
        expected = -advantage / 2 * (np.eye(2)[action[0, t]] - probs) - 0.05 * entropy_slope
        np.testing.assert_allclose(found[0][0, t], expected, atol=1e-5)
        assert found[1][0, t] == pytest.approx(0.3 * 2 * (values[t] - target) / 2, abs=1e-5)
    assert found[1][0, 4] == 0


def test_a_bad_max_ratio_is_named_and_not_the_ratio_that_it_bounds():
    with pytest.raises(InputError, match=r"^max-ratio must be at least 1e-12, not 0"):
        IMPALAConfig(max_ratio=0.0)


def test_minibatches_are_whole_environments():
    with pytest.raises(InputError, match="4 do not split into 3"):
        A2CConfig(num_minibatches=3).build(SPEC)


@pytest.mark.parametrize("name", ["DEFAULTS", "IMPALA"])
def test_it_learns_cartpole(run, name):
    preset = getattr(a2c_control, name)
    shared = {field: getattr(preset, field) for field in ("agent", "num_envs", "actors", "lag")}
    assert evaluate(run(**shared, total_steps=80_000), episodes=10).mean_return > 200

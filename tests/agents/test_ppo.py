from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

from jaxrl import InputError, evaluate
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.ppo import PPO, PPOConfig, Sample
from jaxrl.core import Box, Discrete, Spec
from jaxrl.maths.distributions import Categorical
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing.trial import extra, logged_metrics, rollout, saved_state
from tests.networks.test_user_modules import Wide

SMALL = PPOConfig(rollout_length=16, network=NetworkConfig(hidden_sizes=(8,)))
SPEC = Spec(Box((4,)), Discrete(2), 4)


@dataclass(frozen=True)
class Tabular(PPO):
    """The parameters are each sample's logits and value."""

    def forward(self, params, obs):
        return Categorical(params[0]), params[1], {}


@pytest.mark.parametrize("value_clip", [None, 0.3])
def test_the_loss_equals_a_plain_loop(value_clip):
    rng = np.random.default_rng(0)
    logits, actions = rng.normal(size=(60, 3)), rng.integers(3, size=60)
    value, old_value, target, advantage = rng.normal(size=(4, 60))
    old_prob = rng.uniform(0.1, 0.6, 60)
    config = PPOConfig(value_clip=value_clip, value_weight=0.7, entropy_weight=0.05)
    sample = Sample(None, actions, np.log(old_prob), old_value, target, advantage, None)
    loss, metrics = jax.jit(Tabular(SPEC, None, config).loss)((logits, value), sample, 0.2)
    for i in range(60):
        probs = np.exp(logits[i]) / np.exp(logits[i]).sum()
        ratio = probs[actions[i]] / old_prob[i]
        gain = (min(ratio, 1.2) if advantage[i] > 0 else max(ratio, 0.8)) * advantage[i]
        error = abs(value[i] - target[i])
        if value_clip:
            held = min(max(value[i], old_value[i] - 0.3), old_value[i] + 0.3)
            error = max(error, abs(held - target[i]))
        entropy = -(probs * np.log(probs)).sum()
        assert loss[i] == pytest.approx(-gain + 0.7 * error**2 - 0.05 * entropy, abs=1e-4)
        assert metrics["clip_fraction"][i] == (abs(ratio - 1) > 0.2)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_first_ratio_is_one_while_the_normalisers_move(run, env):
    normalise = NormaliseConfig(observations=True, rewards=True)
    agent = replace(SMALL, epochs=1, num_minibatches=1, normalise=normalise, normalise_values=True)
    rows = logged_metrics(run(env=env, agent=agent, total_steps=256, log_every=1))
    assert len(rows) == 4
    assert all(row["kl"] < 1e-6 and row["clip_fraction"] == 0 for row in rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("env", "network"),
    [
        ("Pendulum-v1", {"hidden_sizes": (256, 256), "memory": "lstm"}),  # packed for the rollout
        pytest.param("gymnax/Breakout-MinAtar", {"torso": "minatar"}, marks=pytest.mark.thorough),
        pytest.param("Pendulum-v1", {"torso": Wide, "memory": "gru"}, marks=pytest.mark.thorough),
    ],
)
def test_the_first_ratio_is_one_at_either_precision(run, env, network, dtype):
    """With so little noise, a rounding that only acting or only learning makes shows in the KL."""
    agent = replace(SMALL, epochs=1, num_minibatches=1, initial_log_std=-7, learning_rate=0.01)
    agent = replace(agent, network=NetworkConfig(dtype=dtype, **network))
    rows = logged_metrics(run(env=env, agent=agent, total_steps=256, log_every=1))
    assert len(rows) == 4
    assert all(row["kl"] < 1e-6 and row["clip_fraction"] == 0 for row in rows)


def test_linear_schedules_keep_their_horizon_when_the_run_is_extended(run):
    linear = {"learning_rate_schedule": "linear", "clip_schedule": "linear"}
    agent = replace(SMALL, learning_rate=0.01, final_fraction=0.2, **linear)
    run(agent=agent, total_steps=256, log_every=1)
    rows = logged_metrics(run(agent=agent, total_steps=384, log_every=1))
    fractions = np.array([1, 0.8, 0.6, 0.4, 0.2, 0.2])
    np.testing.assert_allclose([row["learning_rate"] for row in rows], 0.01 * fractions, rtol=1e-5)
    np.testing.assert_allclose([row["clip"] for row in rows], 0.2 * fractions, rtol=1e-5)


@pytest.mark.parametrize(("target_kl", "factor"), [(1e3, 1.5), (1e-12, 1 / 1.5)])
def test_the_adaptive_rate_moves_each_epoch_and_survives_a_resume(run, target_kl, factor):
    adaptive = {"learning_rate_schedule": "adaptive", "target_kl": target_kl}
    agent = replace(SMALL, epochs=2, learning_rate=0.01, **adaptive)
    run(agent=agent, total_steps=64)
    rates = [row["learning_rate"] for row in logged_metrics(run(agent=agent, total_steps=128))]
    np.testing.assert_allclose(rates, [0.01 * factor**2, 0.01 * factor**4], rtol=1e-5)


@pytest.mark.parametrize("num_envs", [1, 7, 16])
def test_each_rollout_gets_the_same_number_of_gradient_steps(run, num_envs):
    state = saved_state(run(agent=SMALL, num_envs=num_envs, total_steps=3 * 16 * num_envs))
    assert extra(state.learner, "count") == 3 * SMALL.epochs * SMALL.num_minibatches


@pytest.mark.parametrize(("length", "minibatches"), [(4, 3), (4, 16), (1, 8)])
def test_leftover_and_single_sample_minibatches_are_refused(length, minibatches):
    with pytest.raises(InputError, match="equal minibatches of at least 2"):
        PPOConfig(rollout_length=length, num_minibatches=minibatches).build(SPEC)


def test_envpool_time_limits_bootstrap(run):
    """The pole cannot fall in five steps, so every state is worth 1 / (1 - 0.9)."""
    agent = replace(SMALL, discount=0.9, learning_rate=0.02)
    batch, _ = rollout(run(agent=agent, max_episode_steps=5, total_steps=8000))
    assert extra(batch.extras, "value").mean() == pytest.approx(10, abs=0.5)


@pytest.mark.usefixtures("optimised")
def test_ppo_learns_cartpole(run):
    agent = PPOConfig(learning_rate=1e-3, epochs=10, normalise_values=True)
    run_dir = run(agent=agent, num_envs=8, total_steps=30_000)
    assert evaluate(run_dir, episodes=10, checkpoint=0).mean_return < 150
    assert evaluate(run_dir, episodes=10).mean_return > 300

from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from experiments.trpo_atari import DEFAULTS
from jaxrl import InputError, evaluate
from jaxrl.agents.normalise import NormaliseConfig
from jaxrl.agents.trpo import TRPO, Sample, TRPOConfig
from jaxrl.core import Box, Discrete, Spec
from jaxrl.networks.actor_critic import Sequences
from jaxrl.networks.linear_baseline import LinearBaseline
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing import probe
from jaxrl.testing.trial import extra, logged_metrics, rollout

KEY = jax.random.key(0)


def test_the_step_is_the_natural_gradient_of_a_plain_loop_and_none_without_advantages(plain):
    config = TRPOConfig(network=NetworkConfig(hidden_sizes=()), baseline="linear", cg_iterations=30)
    agent = TRPO(Spec(Box((2,)), Discrete(3), 1), lambda obs: obs, config)
    params, rng = plain.scrambled(agent.init(KEY).policy.params, 0), np.random.default_rng(1)
    obs, advantage = rng.normal(size=(40, 1, 2)).astype("f"), rng.normal(size=(40, 1)).astype("f")
    action, valid = rng.integers(3, size=(40, 1)), rng.random((40, 1)) < 0.8
    sample = Sample(Sequences(obs, valid, {}), action, advantage, valid)

    def weights(params):
        return np.vstack([params["params"]["policy"][name] for name in ("kernel", "bias")])

    gradient, fisher = np.zeros(9), 0.1 * np.eye(9)
    for i in np.flatnonzero(valid):
        x = np.append(obs[i, 0], 1)
        probs = np.exp(x @ weights(params)) / np.exp(x @ weights(params)).sum()
        scores = [np.outer(x, np.eye(3)[a] - probs).ravel() for a in range(3)]
        gradient += advantage[i, 0] * scores[action[i, 0]] / valid.sum()
        fisher += sum(p * np.outer(s, s) for p, s in zip(probs, scores, strict=True)) / valid.sum()
    direction = np.linalg.solve(fisher, gradient)
    expected = direction * np.sqrt(2 * 0.01 / (direction @ fisher @ direction))

    improve = jax.jit(agent.improve)
    new, metrics = improve(params, sample, 0.01, KEY)
    np.testing.assert_allclose((weights(new) - weights(params)).ravel(), expected, atol=1e-4)
    assert 0 < metrics["kl"] <= 0.01 and metrics["gain"] > 0

    new, metrics = improve(params, sample._replace(advantage=0 * advantage), 0.01, KEY)
    chex.assert_trees_all_equal(new, params)
    assert metrics["kl"] == metrics["step_fraction"] == 0


def test_the_linear_baseline_recovers_a_quadratic_from_the_valid_rows():
    rng = np.random.default_rng(0)
    obs, valid = rng.normal(size=(200, 2, 3)).astype("f"), rng.random((200, 2)) < 0.7
    obs[..., 2] = 0
    target = np.where(valid, 5 + 2 * obs[..., 0] - obs[..., 1] ** 2, 1000)
    line = LinearBaseline.fit(obs + 1000, target, valid)
    np.testing.assert_allclose(
        line.predict(obs + 1000, valid.shape)[valid], target[valid], atol=0.02
    )
    assert line.predict(obs * 0, valid.shape).min() == pytest.approx(target[valid].min())


def test_the_linear_baseline_does_not_depend_on_the_running_normaliser(run):
    agent = TRPOConfig(
        rollout_length=32, baseline="linear", normalise=NormaliseConfig(observations=True)
    )
    values = extra(rollout(run(agent=agent, total_steps=1))[0].extras, "value")
    assert 0 < values.min() < values.max() < 20 and np.median(values) < values.max()


def test_the_linear_baseline_refuses_images():
    with pytest.raises(InputError, match="baseline neural"):
        TRPOConfig(baseline="linear").build(Spec(Box((4, 84, 84), "uint8"), Discrete(2), 8))


def test_the_neural_baseline_bootstraps_at_time_limits(run):
    agent = TRPOConfig(rollout_length=16, discount=0.9, learning_rate=0.01, normalise_values=True)
    batch, _ = rollout(run(env=probe("Const"), agent=agent, total_steps=2000))
    assert extra(batch.extras, "value").mean() == pytest.approx(10, abs=0.3)


def test_trpo_learns_cartpole_within_its_limit(run):
    agent = TRPOConfig(max_kl=0.02, damping=1e-3, normalise_values=True)
    run_dir = run(agent=agent, num_envs=8, total_steps=30_000, log_every=1)
    assert evaluate(run_dir, episodes=10).mean_return > 300
    rows = logged_metrics(run_dir)
    assert 0.01 < max(row["kl"] for row in rows) <= 0.02
    assert min(row["step_fraction"] for row in rows) < 1


def test_trpo_atari_trains_resumes_evaluates_and_keeps_its_limit(run):
    agent = replace(DEFAULTS.agent, rollout_length=8, cg_iterations=3, fisher_fraction=0.5)
    for budget in 32, 96:
        run_dir = run(env="Pong", agent=agent, total_steps=budget, log_every=1)
    rows = logged_metrics(run_dir)
    assert [row["step"] for row in rows] == [32, 64, 96]
    assert 0 < max(row["kl"] for row in rows) <= agent.max_kl
    assert evaluate(run_dir, episodes=1, max_episode_steps=20).lengths == [20]

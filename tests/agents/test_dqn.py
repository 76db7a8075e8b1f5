from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments import dqn_control
from jaxrl import InputError, evaluate
from jaxrl.agents.dqn import DQN, DQNConfig
from jaxrl.agents.epsilon import EpsilonConfig
from jaxrl.core import Box, Discrete, ReplayConfig, Spec, State, TimeStep
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing import probe

KEY = jax.random.key(0)
SPEC = Spec(Box((3,)), Discrete(4), 2)
SMALL = DQNConfig(
    discount=0.9,
    replay=ReplayConfig(batch_size=8, warm_up_steps=0, steps_per_update=10),
    network=NetworkConfig(hidden_sizes=(8,)),
)


def start(**changes):
    agent = DQN(replace(SMALL, **changes), SPEC, lambda obs: obs)
    return agent, jax.jit(agent.init)(KEY)


def learn_many(agent, state, batch, count, progress=0.0):
    def step(state, key):
        state, metrics, _ = agent.learn(state, batch, jnp.float32(progress), key)
        return state, (state, metrics)

    return jax.lax.scan(step, state, jax.random.split(KEY, count))[1]


@pytest.mark.parametrize(
    ("double", "dueling", "n_steps", "loss"),
    [(False, False, 1, "squared"), (True, False, 3, "huber"), (False, True, 2, "huber")],
)
def test_errors_and_loss_equal_a_numpy_loop(plain, double, dueling, n_steps, loss):
    agent, (policy, learner) = start(double=double, dueling=dueling, n_steps=n_steps, loss=loss)
    online, target = (plain.scrambled(policy.network, seed) for seed in (1, 2))

    def q(network, obs):
        head = network["params"]["head"]
        hidden = np.tanh(plain.layer(head["torso"]["Dense_0"], obs))
        q = plain.layer(head["q"], hidden)
        return q - q.mean() + plain.layer(head["value"], hidden) if dueling else q

    def next_value(obs, _):
        return q(target, obs)[q(online if double else target, obs).argmax()]

    batch = plain.windows(SPEC, n_steps, size=40)
    taken = zip(np.array(batch.steps.obs[0]), np.array(batch.action[0]), strict=True)
    error = abs(
        [q(online, obs)[action] for obs, action in taken] - plain.targets(batch, 0.9, next_value)
    )
    losses = np.where((error > 1) & (loss == "huber"), error - 0.5, error**2 / 2)
    state = State(policy._replace(network=online), learner._replace(target=target))
    _, metrics, priority = jax.jit(agent.learn)(state, batch, 0.0, KEY)
    assert error.min() < 1 < error.max()
    np.testing.assert_allclose(priority, error, atol=1e-5)
    np.testing.assert_allclose(metrics["q_loss"], np.mean(batch.weight * losses), rtol=1e-5)


@pytest.mark.parametrize("double", [False, True])
def test_a_target_takes_the_best_legal_action_where_it_bootstraps(plain, double):
    agent, (policy, _) = start(double=double)
    online, target = (plain.scrambled(policy.network, seed) for seed in (1, 2))
    batch = plain.windows(SPEC, 3, size=40)
    obs = np.array(batch.steps.obs)
    masks = np.concatenate([obs > 0, (obs <= 0).all(-1, keepdims=True)], axis=-1)

    def next_value(obs, _):
        q, chooser = (np.array(agent.q_values(x, obs[None])[0]) for x in (target, online))
        legal = np.flatnonzero([*(obs > 0), (obs <= 0).all()])
        return q[legal[(chooser if double else q)[legal].argmax()]]

    found = agent.targets(online, target, batch.steps._replace(action_mask=masks))
    np.testing.assert_allclose(found, plain.targets(batch, 0.9, next_value), atol=1e-5)
    assert np.abs(found - agent.targets(online, target, batch.steps)).max() > 0.1


def test_hard_copies_fall_on_the_period_with_no_drift(plain):
    agent, state = start(target_period=501)
    states, _ = learn_many(agent, state, plain.windows(SPEC, 3), 560)
    online, target = (
        x["params"]["head"]["q"]["bias"] for x in (states.policy.network, states.learner.target)
    )
    copies = 1 + np.flatnonzero((online == target).all(axis=1))
    np.testing.assert_array_equal(copies, np.ceil(np.arange(1, 12) * 50.1 - 1e-9))
    assert len(np.unique(target, axis=0)) == 12


def test_soft_updates_move_by_tau(plain):
    agent, state = start(target_period=1, target_rate=0.25, learning_rate=0.1)
    new, _, _ = jax.jit(agent.learn)(state, plain.windows(SPEC, 3), 0.0, KEY)
    expected = jax.tree.map(
        lambda a, b: 0.25 * a + 0.75 * b, new.policy.network, state.learner.target
    )
    chex.assert_trees_all_close(new.learner.target, expected, atol=1e-6)


def test_batch_statistics_follow_the_batches_and_are_frozen_in_acting(plain):
    agent, state = start(learning_rate=0.0, network=replace(SMALL.network, norm="batch"))
    batch = plain.windows(SPEC, 3)
    policy = jax.jit(agent.learn)(state, batch, 0.0, KEY)[0].policy
    params, statistics = (policy.network[x]["head"]["torso"] for x in ("params", "batch_stats"))
    mean = plain.layer(params["Dense_0"], batch.steps.obs[0]).mean(axis=0)
    np.testing.assert_allclose(statistics["BatchNorm_0"]["mean"], 0.01 * mean, atol=1e-7)
    alone, together = (agent.q_values(policy.network, batch.steps.obs[0, :n]) for n in (1, 12))
    np.testing.assert_allclose(alone[0], together[0], atol=1e-6)


@pytest.mark.parametrize(("decay", "half_way"), [("linear", 0.505), ("exponential", 0.1)])
def test_epsilon_schedules(decay, half_way):
    epsilon = EpsilonConfig(start=1, end=0.01, fraction=0.2, decay=decay)
    np.testing.assert_allclose(
        epsilon.at(jnp.array([0, 0.1, 0.2, 1])), [1, half_way, 0.01, 0.01], 1e-5
    )


def same_step(count, first=False):
    no = jnp.zeros(count, bool)
    return TimeStep(jnp.ones((count, 3)), jnp.zeros(count), no | first, no, no)


def test_epsilon_is_the_share_of_uniform_actions():
    agent, (policy, _) = start(epsilon=EpsilonConfig(start=0.4))
    greedy, sampled = (
        agent.act(policy, (), same_step(20_000), KEY, explore=e)[0] for e in (False, True)
    )
    expected = 0.1 + 0.6 * np.eye(4)[np.unique(greedy).item()]
    np.testing.assert_allclose(np.bincount(sampled) / 20_000, expected, atol=0.01)


def test_parameter_noise_lasts_an_episode_and_differs_between_environments():
    agent, (policy, _) = start(exploration="parameter-noise")
    act = jax.jit(agent.act, static_argnames="explore")
    carry = agent.init_carry(policy, jnp.arange(2), KEY)
    values = []
    for seed, first in enumerate([[True, True], [False, False], [True, False]]):
        step = same_step(2, jnp.array(first))
        _, carry, extras = act(policy, carry, step, jax.random.key(seed), explore=True)
        values.append(extras.value.tolist())
    assert values[0] == values[1] and values[0][0] != values[0][1]
    assert values[2][0] != values[1][0] and values[2][1] == values[1][1]
    clean = act(policy, carry, step, KEY, explore=False)[2].value
    np.testing.assert_allclose(clean, agent.q_values(policy.network, step.obs).max(-1), rtol=1e-6)


def test_parameter_noise_settles_at_the_divergence_of_epsilon_greedy(plain):
    epsilon = EpsilonConfig(start=0.05, end=0.05)
    agent, state = start(exploration="parameter-noise", learning_rate=0.0, epsilon=epsilon)
    batch = plain.windows(SPEC, 3, size=64)
    scale = learn_many(agent, state, batch, 800)[1]["noise_scale"][-200:].mean()

    def log_policy(size, seed):
        noise = plain.scrambled(state.policy.network, seed)
        network = jax.tree.map(lambda x, n: x + size * n / 0.7, state.policy.network, noise)
        return jax.nn.log_softmax(agent.q_values(network, batch.steps.obs[0]))

    clean = log_policy(0, 0)
    kls = [np.sum(np.exp(clean) * (clean - log_policy(scale, seed))) / 64 for seed in range(60)]
    assert np.median(kls) == pytest.approx(-np.log(1 - 0.05 + 0.05 / 4), rel=0.35)


def test_the_evaluator_uses_the_evaluation_epsilon(run):
    """Uneven pays each action's number, so a greedy policy has two scores."""
    agent = replace(SMALL, learning_rate=0.0, epsilon=EpsilonConfig(end=1.0, evaluation=0.1))
    run_dir = run(env=probe("Uneven"), agent=agent)
    auto, greedy = (
        evaluate(run_dir, episodes=20, trust=True, actions=a) for a in ("auto", "deterministic")
    )
    assert (auto.actions, len(set(greedy.returns))) == ("epsilon-greedy", 2)
    assert 0 < np.abs(np.subtract(auto.returns, greedy.returns)).sum() < 0.2 * sum(auto.lengths)


def test_dqn_learns_cartpole(run):
    run_dir = run(agent=dqn_control.DEFAULTS.agent, total_steps=25_000)
    assert evaluate(run_dir, episodes=10).mean_return > 120


def test_continuous_actions_are_refused():
    with pytest.raises(InputError, match=r"DQN needs discrete actions.*sac_control"):
        SMALL.build(replace(SPEC, action=Box((1,))))

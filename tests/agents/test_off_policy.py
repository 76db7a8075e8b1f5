"""DDPG, TD3 and SAC."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import InputError, evaluate
from jaxrl.agents.critics import lowest
from jaxrl.agents.ddpg import DDPGConfig
from jaxrl.agents.sac import SAC, SACConfig
from jaxrl.agents.td3 import TD3, TD3Config
from jaxrl.core import Box, Discrete, ReplayConfig, Spec, State, TimeStep
from jaxrl.networks.torsos import NetworkConfig

KEY = jax.random.key(0)
SPEC = Spec(Box((3,)), Box((2,)), 2)
SMALL = {
    "discount": 0.9,
    "n_steps": 2,
    "learning_rate": 1e-3,
    "actor_learning_rate": 2e-3,
    "target_rate": 0.25,
    "network": NetworkConfig(hidden_sizes=(8,)),
}


def start(plain, config):
    agent = (SAC if isinstance(config, SACConfig) else TD3)(config, SPEC, lambda obs: obs)
    policy, learner = jax.jit(agent.init)(KEY)
    params, target = (plain.scrambled(learner.critics.params, seed) for seed in (1, 2))
    learner = learner._replace(critics=learner.critics._replace(params=params, target=target))
    if isinstance(agent, TD3):
        learner = learner._replace(target_actor=plain.scrambled(policy.actor, 3))
    return agent, State(policy._replace(actor=plain.scrambled(policy.actor, 4)), learner)


def q_values(plain, critics, obs, action, xp=np):
    """[critics, ...]"""
    heads, x = critics["params"]["q"], xp.concatenate([obs, action], axis=-1)
    members = [
        jax.tree.map(lambda p, i=i: p[i], heads) for i in range(len(heads["Dense_0"]["bias"]))
    ]
    return xp.stack([plain.head(member, x, xp.tanh)[..., 0] for member in members])


def assert_critics_regress_on(plain, next_value, state, batch, result):
    new, metrics, priority = result
    obs, action = np.array(batch.steps.obs[0]), np.array(batch.action[0])
    targets = plain.targets(batch, 0.9, next_value).astype("f")[None]

    def loss(critics):
        error = q_values(plain, critics, obs, action, jnp) - targets
        return jnp.sum(batch.weight[None] * error**2) / len(obs), jnp.abs(error).mean(axis=0)

    before = state.learner.critics.params
    (expected, error), gradient = jax.value_and_grad(loss, has_aux=True)(before)
    np.testing.assert_allclose(priority, error, atol=1e-4)
    np.testing.assert_allclose(metrics["q_loss"], expected, rtol=1e-4)
    np.testing.assert_allclose(metrics["learning_rate"], 1e-3)
    assert_first_adam_step(before, new.learner.critics.params, gradient, 1e-3)


def assert_first_adam_step(before, after, gradient, rate):
    expected = jax.tree.map(lambda x, g: x - rate * np.sign(g), before, gradient)
    chex.assert_trees_all_close(after, expected, atol=rate / 20)


def assert_tracks(target, online, before):
    expected = jax.tree.map(lambda a, b: 0.25 * a + 0.75 * b, online, before)
    chex.assert_trees_all_close(target, expected, atol=1e-6)


@pytest.mark.parametrize(
    "config",
    [DDPGConfig(**SMALL), TD3Config(**SMALL, num_critics=3, smoothing=0.6, policy_delay=1)],
)
def test_deterministic_updates_equal_the_papers(plain, config):
    (agent, state), batch = start(plain, config), plain.windows(SPEC, 2)
    learner, obs = state.learner, np.array(batch.steps.obs[0])
    noise = np.array(config.smoothing * jax.random.normal(jax.random.split(KEY)[0], (12, 2)))

    def next_value(obs, sample):
        action = np.tanh(plain.head(learner.target_actor["params"], obs))
        action = np.clip(action + np.clip(noise[sample], -0.5, 0.5), -1, 1)
        return q_values(plain, learner.critics.target, obs, action).min()

    new, *_ = result = jax.jit(agent.learn)(state, batch, 0.0, KEY)
    assert_critics_regress_on(plain, next_value, state, batch, result)

    def actor_loss(actor):
        action = jnp.tanh(plain.head(actor["params"], obs, jnp.tanh))
        return -q_values(plain, new.learner.critics.params, obs, action, jnp)[0].mean()

    actor = state.policy.actor
    assert_first_adam_step(actor, new.policy.actor, jax.grad(actor_loss)(actor), 2e-3)
    assert_tracks(new.learner.target_actor, new.policy.actor, learner.target_actor)
    assert_tracks(new.learner.critics.target, new.learner.critics.params, learner.critics.target)


def test_the_actor_and_the_targets_wait_for_the_delay(plain):
    agent, state = start(plain, TD3Config(**SMALL, policy_delay=3))
    learn, changes = jax.jit(agent.learn), []
    for _ in range(6):
        old, state = state, learn(state, plain.windows(SPEC, 2), 0.0, KEY)[0]
        before, after = (
            (
                s.learner.critics.params,
                s.policy.actor,
                s.learner.target_actor,
                s.learner.critics.target,
            )
            for s in (old, state)
        )
        changes.append(
            [
                not jax.tree.all(jax.tree.map(np.array_equal, *pair))
                for pair in zip(before, after, strict=True)
            ]
        )
    assert changes == [[True, False, False, False], [True, False, False, False], [True] * 4] * 2


@pytest.mark.parametrize(("target_entropy", "direction"), [(-9.0, -1), (0.69, 1)])
def test_the_soft_update_equals_the_papers(plain, target_entropy, direction):
    agent, state = start(plain, SACConfig(**SMALL, temperature=0.3, target_entropy=target_entropy))
    actor = jax.tree.map(lambda x: 0.4 * x, state.policy.actor)  # tanh stays away from 1
    state, batch = state._replace(policy=state.policy._replace(actor=actor)), plain.windows(SPEC, 2)
    next_noise, _, noise = (jax.random.normal(key, (12, 2)) for key in jax.random.split(KEY, 3))

    def soft_value(actor, critics, obs, noise):
        mean, log_std = jnp.split(plain.head(actor["params"], obs, jnp.tanh), 2, axis=-1)
        x = mean + jnp.exp(log_std) * noise
        density = jax.scipy.stats.norm.pdf(x, mean, jnp.exp(log_std)) * jnp.cosh(x) ** 2
        q = q_values(plain, critics, obs, jnp.tanh(x), jnp).min(axis=0)
        return q - 0.3 * jnp.log(density).sum(axis=-1)

    def next_value(obs, sample):
        return soft_value(actor, state.learner.critics.target, obs, next_noise[sample])

    new, *_ = result = jax.jit(agent.learn)(state, batch, 0.0, KEY)
    assert_critics_regress_on(plain, next_value, state, batch, result)
    critics, obs = new.learner.critics, batch.steps.obs[0]
    gradient = jax.grad(lambda actor: -soft_value(actor, critics.params, obs, noise).mean())(actor)
    assert_first_adam_step(actor, new.policy.actor, gradient, 2e-3)
    assert_tracks(critics.target, critics.params, state.learner.critics.target)
    assert new.learner.log_temperature == pytest.approx(np.log(0.3) + direction * 1e-3, abs=1e-6)


@pytest.mark.parametrize(("noise", "kept"), [("gaussian", 0), ("ornstein-uhlenbeck", 0.85)])
def test_exploration_noise_over_time(noise, kept):
    agent = TD3(TD3Config(**SMALL, noise=noise, noise_scale=0.05), SPEC, lambda obs: obs)
    policy, no = jax.jit(agent.init)(KEY).policy, jnp.zeros(5000, bool)

    def act(carry, time):
        step = TimeStep(jnp.zeros((5000, 3)), no * 0.0, no | (time == 40), no, no)
        return agent.act(policy, carry, step, jax.random.key(time), explore=True)[1::-1]

    _, actions = jax.lax.scan(act, agent.init_carry(policy, no, KEY), jnp.arange(41))
    before, settled, restarted = np.array(actions[38:]).reshape(3, -1)
    assert settled.std() == pytest.approx(0.05 / np.sqrt(1 - kept**2), rel=0.03)
    assert np.corrcoef(before, settled)[0, 1] == pytest.approx(kept, abs=0.03)
    assert restarted.std() == pytest.approx(0.05, rel=0.03)


def test_only_the_critics_train_the_encoder_and_only_replayed_images_are_shifted(plain):
    spec = Spec(Box((36, 36, 1)), Box((2,)), 2)
    settings = SMALL | {
        "network": NetworkConfig(torso="nature", hidden_sizes=(8,)),
        "random_shift": 2,
    }
    agent = TD3(DDPGConfig(**settings), spec, lambda obs: obs)
    state, batch, learn = jax.jit(agent.init)(KEY), plain.windows(spec, 2, 4), jax.jit(agent.learn)
    (one, _, errors), (_, _, others) = (learn(state, batch, 0.0, jax.random.key(s)) for s in (0, 1))
    assert (errors != others).all()  # DDPG's update has no other randomness
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(one.policy.encoder, state.policy.encoder)
    ignored = learn(state, batch._replace(weight=0 * batch.weight), 0.0, KEY)[0]
    chex.assert_trees_all_equal(ignored.policy.encoder, state.policy.encoder)
    act = jax.jit(
        lambda key: agent.act(
            one.policy, (), jax.tree.map(lambda x: x[0], batch.steps), key, explore=False
        )
    )
    chex.assert_trees_all_equal(act(KEY), act(jax.random.key(1)))


@pytest.mark.parametrize("kind", [DDPGConfig, TD3Config, SACConfig])
@pytest.mark.usefixtures("optimised")
def test_each_learns_pendulum(run, kind):
    agent = kind(
        rollout_length=25,
        discount=0.95,
        n_steps=3,
        learning_rate=3e-3,
        target_rate=0.05,
        replay=ReplayConfig(batch_size=64, steps_per_update=2),
        network=NetworkConfig(hidden_sizes=(32, 32), activation="relu"),
    )
    run_dir = run(env="Pendulum-v1", agent=agent, total_steps=10_000)
    assert evaluate(run_dir, episodes=10).mean_return > -400  # random play scores -1,200


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DDPGConfig().build(replace(SPEC, action=Discrete(2))), "DDPG needs continuous"),
        (lambda: SACConfig().build(replace(SPEC, action=Discrete(2))), "dqn_control"),
        (lambda: TD3Config(network=NetworkConfig(norm="batch")), "Only DQN"),
        (lambda: TD3Config(random_shift=4), "for images"),
        (lambda: SACConfig(target_entropy=1.0), "target-entropy must be between"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_the_lowest_critic_alone_gets_the_gradient():
    q = np.float32([[1, 5, 2], [3, 4, 2]])
    np.testing.assert_array_equal(lowest(q), [1, 4, 2])
    gradient = jax.grad(lambda q: lowest(q).sum())(q)
    np.testing.assert_array_equal(gradient, [[1, 0, 1], [0, 1, 0]])

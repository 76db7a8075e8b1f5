"""DQN's categorical head, noisy layers and Munchausen target."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.rainbow_atari import ATARI100K
from jaxrl import InputError
from jaxrl.agents.dqn import DQN, DQNConfig
from jaxrl.agents.rainbow import RainbowConfig
from jaxrl.core import Box, Discrete, Spec, State, TimeStep
from jaxrl.maths.categorical import Support
from jaxrl.networks.noisy import NoisyDense, with_noise
from jaxrl.networks.q_network import QHead
from jaxrl.networks.torsos import NetworkConfig

KEY = jax.random.key(0)
SPEC = Spec(Box((3,)), Discrete(4), 2)
SMALL = {
    "discount": 0.9,
    "support": Support(atoms=7, low=-3.0, high=3.0),
    "network": NetworkConfig(torso="mlp", hidden_sizes=(8,)),
}
ATOMS, TAU = np.linspace(-3, 3, 7), 0.5


@pytest.mark.parametrize(
    ("categorical", "munchausen", "double", "n_steps"),
    [(True, False, True, 3), (False, True, False, 1), (True, True, True, 2)],
)
def test_the_loss_equals_a_numpy_loop(plain, categorical, munchausen, double, n_steps):
    switches = {"categorical": categorical, "munchausen": munchausen, "double": double}
    config = DQNConfig(**SMALL, **switches, n_steps=n_steps, munchausen_temperature=TAU)
    agent, batch = DQN(config, SPEC, lambda obs: obs), plain.windows(SPEC, n_steps, size=40)
    policy, learner = jax.jit(agent.init)(KEY)
    online, target = (plain.scrambled(policy.network, seed) for seed in (1, 2))
    obs, action = np.array(batch.steps.obs), np.array(batch.action[0])
    legal = np.concatenate([obs > -0.5, np.ones_like(obs[..., :1], bool)], axis=-1)
    legal[0, np.arange(40), action] = True

    def outputs(network, obs):
        """Each action's probabilities, or its value."""
        head = network["params"]["head"]
        hidden = np.tanh(plain.layer(head["torso"]["Dense_0"], obs))
        x = plain.layer(head["q"], hidden).reshape(4, -1)
        x = x - x.mean(axis=0) + plain.layer(head["value"], hidden)
        return np.array([plain.softmax(row) for row in x]) if categorical else x[:, 0]

    def q(network, t, sample):
        x = outputs(network, obs[t, sample])
        return np.where(legal[t, sample], x @ ATOMS if categorical else x, -np.inf)

    errors, bonuses = [], []
    for sample, (reward, discount, t) in enumerate(plain.lookahead(batch, 0.9)):
        values = q(online if double else target, t, sample)
        pi = plain.softmax(values / TAU) if munchausen else np.eye(4)[values.argmax()]
        bonuses.append(TAU * np.log(plain.softmax(q(target, 0, sample) / TAU)[action[sample]]))
        reward += munchausen * 0.9 * max(bonuses[-1], -1)
        wanted, following = 0, outputs(target, obs[t, sample])
        for a in np.flatnonzero(pi):
            moved = reward + discount * (
                (ATOMS if categorical else following[a]) - TAU * np.log(pi[a])
            )
            wanted += pi[a] * (
                plain.projected(ATOMS, moved, following[a]) if categorical else moved
            )
        own = outputs(online, obs[0, sample])[action[sample]]
        errors.append(-wanted @ np.log(own) if categorical else abs(own - wanted))

    state = State(policy._replace(network=online), learner._replace(target=target))
    batch = batch._replace(steps=batch.steps._replace(action_mask=jnp.array(legal)))
    _, metrics, priority = jax.jit(agent.learn)(state, batch, 0.0, KEY)
    assert min(bonuses) < -1 < max(bonuses)
    np.testing.assert_allclose(priority, errors, atol=1e-4)
    if categorical:
        np.testing.assert_allclose(metrics["q_loss"], np.mean(batch.weight * priority), rtol=1e-5)


def test_a_noisy_layer_is_a_dense_one_with_factorised_noise_on_its_weights(plain):
    layer, x = NoisyDense(5, std=0.5), np.random.default_rng(0).normal(size=(3, 16)).astype("f")
    start = layer.init(KEY, x)["params"]
    assert 0.2 < np.abs(start["kernel"]).max() <= 0.25 and (start["kernel_std"] == 0.125).all()
    variables = {"params": (p := plain.scrambled(start, 1))}
    np.testing.assert_allclose(layer.apply(variables, x), plain.layer(p, x), atol=1e-5)
    noisy = with_noise(variables, KEY, rows=3)
    expected = [
        row @ (p["kernel"] + p["kernel_std"] * np.outer(into, out))
        + p["bias"]
        + p["bias_std"] * out
        for row, into, out in zip(x, *map(np.array, noisy["noise"].values()), strict=True)
    ]
    np.testing.assert_allclose(layer.apply(noisy, x), expected, atol=1e-5)
    noise = with_noise(variables, KEY, rows=2000)["noise"]["inputs"]
    normal = noise * np.abs(noise)  # undoes sign(x) sqrt(|x|)
    np.testing.assert_allclose([normal.mean(), normal.std()], [0, 1], atol=0.02)


def test_noise_explores_and_is_learned_but_is_neither_scored_nor_stored(plain):
    agent = DQN(RainbowConfig(**SMALL), SPEC, lambda obs: obs)
    state, no = jax.jit(agent.init)(KEY), jnp.zeros(50, bool)
    step = TimeStep(jnp.ones((50, 3)), jnp.zeros(50), no, no, no)
    act = jax.jit(agent.act, static_argnames="explore")
    played = [act(state.policy, (), step, KEY, explore=x)[0].tolist() for x in (True, False)]
    assert [len(set(x)) for x in played] == [4, 1]
    network = jax.jit(agent.learn)(state, plain.windows(SPEC, 3), 0.0, KEY)[0].policy.network
    before, after = (x["params"]["head"]["q"]["bias_std"] for x in (state.policy.network, network))
    assert (before != after).all() and list(network) == ["params"]


def test_switches_that_do_not_suit_the_head_or_each_other_are_refused():
    class Fork(DQN):
        head = QHead(SMALL["network"], 4)

    with pytest.raises(InputError, match="Fork has no noisy layers"):
        jax.eval_shape(Fork(DQNConfig(noisy=True), SPEC, lambda obs: obs).init, KEY)
    with pytest.raises(InputError, match="Fork gives no logit"):
        jax.eval_shape(Fork(DQNConfig(categorical=True), SPEC, lambda obs: obs).init, KEY)
    with pytest.raises(InputError, match="nothing explores"):
        RainbowConfig(noisy=False)
    with pytest.raises(InputError, match="no-noisy"):
        replace(RainbowConfig(), exploration="parameter-noise")


def test_a_run_does_not_start_from_one_with_another_support(run, tmp_path):
    source = run(agent=RainbowConfig(**SMALL))
    other = RainbowConfig(**SMALL | {"support": Support(atoms=7, low=0.0, high=100.0)})
    with pytest.raises(InputError, match=r"support\.high: 3\.0 there, 100\.0 here"):
        run(agent=other, init_from=source, run_dir=tmp_path / "other")


def test_the_atari100k_preset_explores_as_dopamine_does():
    agent = ATARI100K.agent
    # DER.gin names a decay, but Dopamine's agent ignores it when its layers are noisy.
    assert [agent.epsilon.at(x) for x in (0.0, 0.02, 1.0)] == pytest.approx([0.01] * 3)
    assert agent.noisy_std == 0.1

"""A fork changes weights, reads activations, and adds to TD3's losses."""

from dataclasses import dataclass, replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.agents.ppo import PPO, PPOConfig
from jaxrl.agents.td3 import TD3
from jaxrl.core import Box, Discrete, Spec
from jaxrl.runs.trees import by_name
from jaxrl.testing.trial import saved_state
from tests import candidates

KEY = jax.random.key(0)


def inner(name):
    action = Discrete(2) if "QN" in name else Box((2,))
    return getattr(candidates, name).make_agent(Spec(Box((3,)), action, 4), lambda obs: obs)


@dataclass(frozen=True)
class Halving(PPO):
    weights_period = 3

    def change_weights(self, state, key):
        return self.map_weights(lambda name, x: x / 2 if "kernel" in name else x, state)


@dataclass(frozen=True)
class HalvingConfig(PPOConfig):
    def make_agent(self, spec, prepare):
        return Halving(spec, prepare, self)


def test_weights_change_at_each_period_across_a_resume(run):
    agent = HalvingConfig(**vars(replace(candidates.PPO, learning_rate=0.0, epochs=1)))
    sizes = []
    for updates in 2, 3, 5, 7:
        state = saved_state(run(agent=agent, total_steps=64 * updates, schedule_steps=1000))
        sizes.append(np.linalg.norm(state.policy.agent.params["params"]["value"]["kernel"]))
    assert sizes == pytest.approx([1, 0.5, 0.5, 0.25], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "copies"),
    {"PPO": 4, "TRPO": 4, "A2C": 4, "PQN": 2, "DQN": 6, "TD3": 8, "SAC": 6, "XQC": 6}.items(),
)
def test_map_weights_reaches_every_kernel_and_no_other_state(name, copies, monkeypatch):
    monkeypatch.setattr("jaxrl.ops.packing.MOST", 0)  # the moments then have the weights' paths
    agent, seen = inner(name), []
    state = jax.eval_shape(agent.init, KEY)
    agent.map_weights(lambda path, x, same: seen.append(path), state, state)
    assert sum(path.endswith("kernel") for path in seen) == copies
    layers = ".kernel", ".bias", ".scale", ".log_std"
    others = [
        x for x in by_name(state) if x.endswith(layers) and not {"mu", "nu"} & {*x.split(".")}
    ]
    assert seen == others


@pytest.mark.parametrize(
    ("name", "layers"),
    {
        "PPO": {
            "torso": "policy.params.params.torso",
            "value_torso": "policy.params.params.value_torso",
        },
        "DQN": {"head/torso": "policy.network.params.head.torso"},
        "PQN": {"head/torso": "policy.params.params.head.torso"},
        "TD3": {
            "actor/torso": "policy.actor.params.torso",
            "critics/q/torso": "learner.critics.params.params.q.torso",
        },
    }.items(),
)
def test_activations_equal_numpy_s(name, layers, plain):
    agent = inner(name)
    state = plain.scrambled(jax.eval_shape(agent.init, KEY), 0)
    batch, weights = plain.windows(agent.spec, 2)._replace(carry={}), by_name(state)
    found = agent.activations(state, batch)
    assert found.keys() == {f"{x}/hidden/0" for x in layers}
    for layer, path in layers.items():
        x = np.array(batch.steps.obs[:-1]).reshape(24, 3)
        x = np.hstack([x, np.reshape(batch.action, (24, 2))]) if "critics" in layer else x
        kernel, bias = (weights[f"{path}.Dense_0.{part}"] for part in ("kernel", "bias"))
        expected = np.tanh(x @ kernel + bias[..., None, :])
        np.testing.assert_allclose(found[f"{layer}/hidden/0"], expected, atol=1e-5)


def test_xqc_has_activations_too(plain):
    agent = inner("XQC")
    found = jax.eval_shape(
        lambda x: agent.activations(agent.init(KEY), x), plain.windows(agent.spec, 1)
    )
    assert [x.shape for x in found.values()] == [(12, 16), (2, 12, 16)]


@dataclass(frozen=True)
class Cautious(TD3):
    def actor_loss(self, q, action, batch):
        return jnp.sum((action - batch.action[0]) ** 2, axis=-1) - 0.5 * q

    def added_to_critic_loss(self, critics, features, batch, key):
        return 3 * self.q_values(critics, features, -batch.action[0], key)[0]


def test_ddpg_s_hooks_see_the_batch_and_are_trained_through(plain):
    config = replace(candidates.DDPG, optimiser="sgd")
    agents = [x(config, Spec(Box((3,)), Box((2,)), 4), lambda obs: obs) for x in (TD3, Cautious)]
    state, batch = agents[0].init(KEY), plain.windows(agents[0].spec, 1)
    state = state._replace(policy=plain.scrambled(state.policy, 1))
    (usual, before, _), (new, after, _) = (jax.jit(x.learn)(state, batch, 0.0, KEY) for x in agents)
    obs, taken, weight = jax.device_get((batch.steps.obs[0], batch.action[0], batch.weight))

    def q(state, action):
        params = jax.tree.map(lambda x: np.array(x[0]), state.learner.critics.params)
        return plain.head(params["params"]["q"], np.hstack([obs, action]))[:, 0]

    added = np.mean(weight * 3 * q(state, -taken))
    assert after["q_loss"] - before["q_loss"] == pytest.approx(added, abs=1e-5)
    biases = [x.learner.critics.params["params"]["q"]["Dense_0"]["bias"] for x in (usual, new)]
    chex.assert_trees_all_close(
        biases[0] - biases[1], np.array([[0.03 * weight.mean()]]), atol=1e-6
    )
    action = np.tanh(plain.head(state.policy.actor["params"], obs))
    expected = np.mean(((action - taken) ** 2).sum(1) - 0.5 * q(new, action))
    assert after["actor_loss"] == pytest.approx(expected, rel=1e-4)

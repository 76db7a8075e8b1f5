from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.normalise import NormaliseConfig, Normaliser
from jaxrl.agents.wrapper import Wrapper
from jaxrl.core import Box, Discrete, Plan, Spec, State, TimeStep, Trajectory

KEY = jax.random.key(0)
SPEC = Spec({"x": Box((2,)), "pixel": Box((1,), "uint8"), "n": Discrete(2)}, Discrete(2), 3)


@dataclass
class Spy:
    """Reports what it is shown."""

    prepare: object
    plan: Plan = Plan(4)

    def init(self, key):
        return State((), ())

    def init_carry(self, policy, env_ids, key):
        return ()

    def act(self, policy, carry, step, key, *, explore):
        return jnp.zeros(3, int), carry, ()

    def learn(self, state, batch, progress, key):
        return state, {"obs": self.prepare(batch.steps.obs), "reward": batch.steps.reward}, None


def test_statistics_match_a_plain_loop_and_apply_from_the_next_update():
    rng = np.random.default_rng(0)
    obs = {
        "x": rng.normal(1000, 3, (9, 3, 2)).astype("f"),
        "pixel": rng.integers(256, size=(9, 3, 1), dtype=np.uint8),
        "n": rng.integers(2, size=(9, 3)),
    }
    reward, first = rng.normal(size=(9, 3)).astype("f"), rng.random((9, 3)) < 0.3
    steps = TimeStep(obs, reward, first, first, first)
    agent = Wrapper(
        Spy, Normaliser(NormaliseConfig(observations=True, rewards=True, clip=1.5), SPEC, 0.9)
    )
    state = agent.init(KEY)
    start = carry = agent.init_carry(state.policy, jnp.arange(3), KEY)
    extras, returns, running = [], [], np.zeros(3)
    for t in range(8):
        step = jax.tree.map(lambda x, t=t: x[t], steps)
        _, carry, extra = agent.act(state.policy, carry, step, KEY, explore=True)
        extras.append(extra)
        for env in range(3):
            running[env] = 0 if first[t, env] else 0.9 * running[env] + reward[t, env]
            returns += [] if first[t, env] else [running[env]]
    batch = Trajectory(steps, None, jax.tree.map(lambda *x: jnp.stack(x), *extras), start, None)

    learn = jax.jit(agent.learn)
    state, seen, _ = learn(state, batch, 0.0, KEY)
    np.testing.assert_allclose(seen["obs"]["pixel"], obs["pixel"] / 255, atol=1e-6)
    _, seen, _ = learn(state, batch, 0.0, KEY)
    for name in "x", "pixel":
        rows = obs[name][:-1].astype(float)
        expected = (obs[name] - rows.mean((0, 1))) / rows.std((0, 1))
        np.testing.assert_allclose(seen["obs"][name], expected.clip(-1.5, 1.5), atol=1e-3)
    np.testing.assert_array_equal(seen["obs"]["n"], np.eye(2)[obs["n"]])
    np.testing.assert_allclose(
        seen["reward"], (reward / np.std(returns)).clip(-1.5, 1.5), atol=1e-5
    )


def test_replayed_reward_statistics_include_the_reward_of_an_ending(plain):
    config = DQNConfig(discount=0.5, normalise=NormaliseConfig(rewards=True))
    spec, key = Spec(Box((3,)), Discrete(2), 2), jax.random.key(0)
    agent, batch = config.build(spec), plain.windows(spec, 3)
    earlier = np.arange(36, dtype="f").reshape(3, 12)
    batch = batch._replace(extras=((), earlier))
    moments = jax.jit(agent.learn)(jax.jit(agent.init)(key), batch, 0.0, key)[0].policy.returns
    assert batch.steps.terminal[1].any()
    returns = 0.5 * earlier[0] + batch.steps.reward[1]
    np.testing.assert_allclose(moments[:3], (12, returns.mean(), returns.var()), rtol=1e-5)


def test_the_divisor_keeps_the_largest_return_within_max_return():
    config = NormaliseConfig(rewards=True, max_return=2.0)
    agent, no = (
        Wrapper(Spy, Normaliser(config, Spec(Box((1,)), Discrete(2), 100), 0.9)),
        np.zeros((2, 100), bool),
    )
    rare = np.zeros((2, 100), "f")
    rare[:, 0] = -30  # their standard deviation is about 3, which would make this -10
    batch = Trajectory(
        TimeStep(rare[..., None], rare, no, no, no), None, ((), rare[:1]), None, None
    )
    state = agent.learn(agent.init(KEY), batch, 0.0, KEY)[0]
    assert agent.learn(state, batch, 0.0, KEY)[1]["reward"][1, 0] == -2

"""Every agent that follows a gradient takes an ordinary optimiser."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.agents.bc import BCConfig
from jaxrl.core import Box, Discrete, Spec
from jaxrl.data.buffer import example_rollout
from jaxrl.testing import Trial, checks_for, probe
from jaxrl.testing.trial import saved_state
from jaxrl.user_code import names
from tests import candidates
from tests.candidates import CANDIDATES

GOALS = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box((2,)))


@pytest.mark.parametrize(
    ("agent", "name"),
    [
        pytest.param(agent, name, marks=[] if i == j else pytest.mark.thorough)
        for i, agent in enumerate(["ppo", "dqn", "sac"])
        for j, name in enumerate(["optax:radam", "adamw", "muon"])
    ],
)
def test_it_learns(agent, name, tmp_path):
    candidate = CANDIDATES[agent]
    candidate = replace(candidate, agent=replace(candidate.agent, optimiser=name))
    [check] = (x for x in checks_for(candidate) if "optimum" in x.__name__)
    check(Trial(candidate, tmp_path))


def frozen(rate):
    return optax.set_to_zero()


@pytest.mark.parametrize(
    "name", ["PPO", "TRPO", "A2C", "PQN", "DQN", "TD3", "SAC", "XQC", "HIRO", "BC"]
)
def test_each_agent_s_weights_have_the_named_optimiser(name):
    config = replace(getattr(candidates, name, BCConfig()), optimiser="optax:adagrad")
    action = Discrete(2) if "QN" in name else Box((1,))
    agent = config.build(spec := Spec(GOALS, action, 4))
    state = jax.eval_shape(agent.init, jax.random.key(0))
    paths = [jax.tree_util.keystr(x) for x, _ in jax.tree.leaves_with_path(state.learner)]
    assert any("sum_of_squares" in x for x in paths)
    assert all("temperature" in x for x in paths if ".nu" in x)

    def learn(state, key):
        shapes = example_rollout(agent, state.policy, spec)
        rows = agent.plan.window if agent.plan.replay else agent.plan.rollout_length
        batch = jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), shapes)
        steps = jax.tree.map(lambda x: np.concatenate([x, x[:1]]), batch.steps)
        carry = None if agent.plan.replay else agent.init_carry(state.policy, np.arange(4), key)
        batch = jax.device_put(batch._replace(steps=steps, carry=carry, weight=np.ones(4, "f")))
        return agent.learn(state, batch, 0.5, key)[0]

    chex.assert_trees_all_equal_shapes(jax.eval_shape(learn, state, jax.random.key(0)), state)


def test_a_resume_with_muon_is_exact(run, tmp_path):
    agent = replace(candidates.SAC, optimiser="muon", weight_decay=0.1, final_fraction=0.1)
    task = {"env": probe("Target"), "env_option": {"box": True}, "schedule_steps": 384}
    whole = run(**task, agent=agent, total_steps=384, run_dir=tmp_path / "whole")
    for steps in 256, 384:
        parts = run(**task, agent=agent, total_steps=steps)
    chex.assert_trees_all_equal(saved_state(whole), saved_state(parts))


def test_rates_and_decays_differ_within_one_program(tmp_path):
    def config(rate, decay):
        agent = replace(candidates.PPO, optimiser=frozen, learning_rate=rate, weight_decay=decay)
        agent = replace(agent, epochs=1, num_minibatches=2, learning_rate_schedule="constant")
        folder = tmp_path / f"{rate}-{decay}"
        return jaxrl.Config(env="CartPole", agent=agent, num_envs=2, total_steps=32, run_dir=folder)

    settings = (0.1, 0.0), (0.1, 2.0), (0.25, 2.0)
    runs = jaxrl.train_many([config(*x) for x in settings])
    kernels = [jaxrl.load(x.run_dir).params["agent.params.params.value.kernel"] for x in runs]
    for kernel, (rate, decay) in zip(kernels, settings, strict=True):
        np.testing.assert_allclose(kernel, kernels[0] * (1 - rate * decay) ** 2, rtol=1e-5)


def test_a_policy_plays_without_its_optimiser_s_code(run, monkeypatch):
    agent = replace(candidates.SAC, optimiser=lambda rate: optax.sgd(rate, momentum=0.9))
    run_dir = run(env="Pendulum", agent=agent, total_steps=192)
    monkeypatch.setattr(names, "given", {})
    manifest = json.loads((path := run_dir / "config.json").read_text())
    manifest["config"]["agent"]["optimiser"] = "absent_and_untrusted:make"
    path.write_text(json.dumps(manifest))
    assert np.isfinite(jaxrl.load(run_dir).values(np.ones(3, "f")))

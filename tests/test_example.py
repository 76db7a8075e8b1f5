import ast
import importlib
import json
import re
import sys
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.agents.dqn import DQN, DQNConfig
from jaxrl.agents.ppo import PPO, PPOConfig
from jaxrl.core import Box, Discrete, Spec, TimeStep, Trajectory
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.runs.agent_names import class_named, name_of
from jaxrl.testing import Candidate, Trial, checks_for, probe
from jaxrl.testing.trial import logged_episodes, logged_metrics, saved_state
from tests import candidates

ROOT = Path(__file__).parent.parent
GUIDE = (ROOT / "docs/extending.md").read_text()
SMALL = {"rollout_length": 16, "learning_rate": 1e-2, "network": NetworkConfig(hidden_sizes=(8,))}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("reward_ppo")


def test_at_weight_zero_it_is_ppo_and_above_it_the_head_learns(example, run, tmp_path):
    # Entropy keeps wrong answers coming, so that a good guess needs both the cue and the action.
    settings = SMALL | {"entropy_weight": 1.0, "max_gradient_norm": 0.01}
    fork = example.RewardPPOConfig(**settings)
    agents = {"ppo": PPOConfig(**settings), "off": replace(fork, reward_weight=0.0), "on": fork}
    ppo, off, on = (
        run(env=probe("Target"), agent=agent, total_steps=2048, run_dir=tmp_path / name)
        for name, agent in agents.items()
    )
    network = {r: saved_state(r).policy.agent.params["params"] for r in (ppo, off, on)}
    chex.assert_trees_all_equal(network[ppo], network[off])
    assert logged_episodes(ppo) == logged_episodes(off)

    assert np.var([row["return"] for row in logged_episodes(on)[-200:]]) > 0.15
    assert logged_metrics(on)[-1]["reward_loss"] < 0.03 < logged_metrics(off)[-1]["reward_loss"]
    kernels = [network[r]["torso"]["Dense_0"]["kernel"] for r in (off, on)]
    assert np.abs(kernels[0] - kernels[1]).max() > 0.05
    assert json.loads((on / "config.json").read_text())["agent"] == "reward_ppo:RewardPPOConfig"


@pytest.mark.parametrize("space", [Discrete(3), Box((2,))])
def test_the_added_loss_equals_numpy_and_reaches_the_policy_torso(example, space):
    rng, spec, key = np.random.default_rng(0), Spec(Box((4,)), space, 2), jax.random.key(0)
    config = example.RewardPPOConfig(**SMALL, reward_weight=0.7)
    fork, ppo = config.make_agent(spec, lambda obs: obs), PPO(spec, lambda obs: obs, config)
    policy = jax.eval_shape(fork.init, key).policy
    policy = jax.tree.map(lambda x: rng.uniform(0.1, 0.5, x.shape).astype(x.dtype), policy)
    obs, reward = rng.normal(size=(6, 2, 4)).astype("f"), rng.normal(size=(6, 2)).astype("f")
    no = np.zeros((6, 2), bool)
    steps = TimeStep(obs, reward, no, no, no)

    @jax.jit
    def losses(policy):
        action, _, extras = jax.vmap(lambda s, k: fork.act(policy, {}, s, k, explore=True))(
            jax.tree.map(lambda x: x[:-1], steps), jax.random.split(key, 5)
        )
        sample, _ = fork.samples(policy, Trajectory(steps, action, extras, {}, None))

        def added(params):
            return fork.loss(params, sample, 0.2)[1]["reward_loss"].sum()

        both = [agent.loss(policy.params, sample, 0.2)[0].reshape(5, 2) for agent in (fork, ppo)]
        return action, both[0] - both[1], jax.grad(added)(policy.params)["params"]

    def layer(weights, x):
        return x @ weights["kernel"] + weights["bias"]

    action, added, gradient = jax.device_get(losses(policy))
    head = policy.params["reward_head"]["params"]
    for t, env in np.ndindex(5, 2):
        features = np.tanh(layer(policy.params["params"]["torso"]["Dense_0"], obs[t, env]))
        taken = np.eye(3)[action[t, env]] if isinstance(space, Discrete) else action[t, env]
        hidden = np.tanh(layer(head["layers_0"], np.concatenate([features, taken])))
        error = layer(head["layers_2"], hidden)[0] - reward[t + 1, env]
        assert added[t, env] == pytest.approx(0.7 * error**2, rel=1e-3, abs=1e-4)
    moved = {name for name, part in gradient.items() if any(map(np.any, jax.tree.leaves(part)))}
    assert moved == {"torso"}


@pytest.mark.parametrize(
    ("script", "module_flag", "module"),
    [
        ("my_idea.py", None, "my_idea"),
        ("my_idea.py", "my_idea", "my_idea"),
        ("ideas/mine.py", None, "ideas.mine"),
        ("ideas/mine.py", "ideas.mine", "ideas.mine"),
    ],
)
def test_a_running_script_has_its_importable_name_and_is_not_imported_again(
    monkeypatch, tmp_path, script, module_flag, module
):
    (tmp_path / "ideas").mkdir()
    (tmp_path / "ideas/__init__.py").touch()
    mine = type("Mine", (PPOConfig,), {"__module__": "__main__"})
    spec = module_flag and ModuleSpec(module_flag, None)
    main = SimpleNamespace(__file__=str(tmp_path / script), __spec__=spec, Mine=mine)
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert name_of(mine) == f"{module}:Mine"
    assert class_named(name_of(mine)) is mine


def test_a_file_name_with_a_hyphen_opens(tmp_path, monkeypatch):
    (tmp_path / "my-idea.py").write_text("from jaxrl.agents.ppo import PPOConfig as Mine")
    monkeypatch.syspath_prepend(tmp_path)
    assert class_named("my-idea:Mine") is PPOConfig


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lost_idea:Mine", "No module named 'lost_idea'.*PYTHONPATH"),
        ("json:Mine", "no attribute 'Mine'"),
        ("json:loads", "not a config dataclass"),
    ],
)
def test_what_is_missing_is_named(name, message):
    with pytest.raises(InputError, match=message):
        class_named(name)


def candidate_for(name):
    """A candidate for an example's agent."""
    module = importlib.import_module(name)
    if name == "qr_dqn":
        return Candidate(module.QRDQNConfig(**vars(candidates.DQN), quantiles=8), steps=4096)
    if name == "droq":
        return Candidate(module.DroQConfig(**vars(candidates.SAC)), box=True, steps=4096)
    if name == "rnd":
        return Candidate(module.RNDConfig(**vars(candidates.PPO), curiosity=0.01))
    network = replace(module.NETWORK, torso_option={"width": 16}, memory_size=16)
    return Candidate(replace(candidates.PPO, network=network, learning_rate=3e-3), remembers=True)


with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples")
    FORKS = {name: candidate_for(name) for name in ("qr_dqn", "droq", "rnd", "own_network")}


@pytest.mark.parametrize(
    ("candidate", "check"),
    [
        pytest.param(
            candidate,
            check,
            id=f"{name}-{check.__name__}",
            marks=[] if check.__name__.startswith("off_centre") else pytest.mark.thorough,
        )
        for name, candidate in FORKS.items()
        for check in checks_for(candidate)
    ],
)
def test_each_example_keeps_the_contract(candidate, check, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=":")
    check(Trial(candidate, tmp_path))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_the_examples_import_only_public_names(path):
    imports = [x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.ImportFrom)]
    used = {y.name for x in imports for y in x.names if x.module.startswith("jaxrl")}
    pages = "".join(x.read_text() for x in ROOT.glob("docs/*.md") if x.stem != "architecture")
    spans = re.findall(r"`([^`\n]+)`", pages)
    assert used and used <= set(re.findall(r"\w+", " ".join(spans)))


def test_the_quantile_loss_equals_a_plain_loop():
    agent = FORKS["qr_dqn"].agent.make_agent(None, None)
    output, target = np.random.default_rng(0).normal(size=(2, 8)) * 2
    expected = 0
    for i, j in np.ndindex(8, 8):
        error, tau = target[j] - output[i], (2 * i + 1) / 16
        huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
        expected += (tau if error > 0 else 1 - tau) * huber / 8
    assert agent.td_loss(output, target)[0] == pytest.approx(expected, rel=1e-5)


def test_each_of_droq_s_critics_drops_other_units_in_each_pass():
    config = replace(FORKS["droq"].agent, dropout=0.3)
    agent = config.make_agent(Spec(Box((3,)), Box((1,)), 1), lambda obs: obs)
    encoder, critics, _ = jax.jit(agent.initial_critics)(jax.random.key(0))
    alike = jax.tree.map(lambda x: np.stack([x[0]] * 2), critics.params)
    features, action = agent.encode(encoder, np.ones((1, 3), "f")), np.ones((1, 1), "f")
    q = [agent.q_values(alike, features, action, jax.random.key(seed)) for seed in (0, 1, 0)]
    assert len(np.unique(q[:2])) == 4 and (q[0] == q[2]).all()


@dataclass(frozen=True)
class Counting(DQN):
    def initial_fork_state(self, key):
        return jnp.int32(0)

    def update_fork_state(self, state, batch, key):
        return self.fork_state + 1, {"paid": batch.steps.reward[1].mean()}

    def added_to_rewards(self, batch):
        return jnp.full(batch.action.shape, 2.0) * (self.fork_state >= 0)


@dataclass(frozen=True)
class CountingConfig(DQNConfig):
    def make_agent(self, spec, prepare):
        return Counting(self, spec, prepare)


def test_an_intrinsic_reward_is_learned_but_not_scored_and_own_state_is_saved(run):
    task = {"env": probe("Const"), "env_option": {"length": 1, "ends": True}, "log_every": 256}
    for steps in 512, 2048:
        run_dir = run(
            **task,
            agent=CountingConfig(**vars(candidates.DQN)),
            total_steps=steps,
            schedule_steps=2048,
        )
    last = logged_metrics(run_dir)[-1]
    assert (last["q"], last["paid"], last["mean_return"]) == pytest.approx((3, 1, 1), abs=0.05)
    assert saved_state(run_dir).policy.fork_state == last["updates"] == 960

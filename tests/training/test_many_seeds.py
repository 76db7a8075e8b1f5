import json
import shutil
from dataclasses import dataclass, field, replace

import chex
import jax.numpy as jnp
import pytest

from experiments import dqn_control, ppo_control
from jaxrl import InputError, RunError, evaluate, run_experiment, train, train_many, train_seeds
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.runs.events import read_events
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, saved_state
from tests.candidates import XQC

NETWORK = NetworkConfig(hidden_sizes=(8,))
LSTM = replace(NETWORK, memory="lstm", memory_size=4)
REPLAY = replace(dqn_control.DEFAULTS.agent.replay, warm_up_steps=64, prioritised=True)
AGENTS = {
    "ppo": replace(
        ppo_control.DEFAULTS.agent, rollout_length=16, epochs=1, num_minibatches=2, network=LSTM
    ),
    "dqn": replace(dqn_control.DEFAULTS.agent, rollout_length=16, network=NETWORK, replay=REPLAY),
    "xqc": replace(XQC, learning_rate=1e-4, replay=replace(XQC.replay, warm_up_steps=64)),
}
BASE = replace(
    ppo_control.DEFAULTS, num_envs=4, total_steps=256, checkpoint_every=999, tensorboard=False
)


@pytest.mark.parametrize("name", AGENTS)
def test_each_seed_learns_as_it_would_alone_and_resumes_either_way(tmp_path, name):
    task = {"env": "Pendulum-v1", "max_episode_steps": 20} if name == "xqc" else {}
    config = replace(BASE, agent=AGENTS[name], run_dir=tmp_path, schedule_steps=256, **task)
    train(replace(config, seed=7, run_dir=tmp_path / "alone"))
    train_seeds(replace(config, total_steps=128), [3, 7])
    train(replace(config, total_steps=192, seed=7, run_dir=tmp_path / "seed7"))
    train(replace(config, total_steps=192, seed=3, run_dir=tmp_path / "seed3"))
    results = train_seeds(config, [3, 7])

    assert [result.steps for result in results] == [256, 256]
    three, seven, alone = (tmp_path / folder for folder in ("seed3", "seed7", "alone"))
    assert [event.kind for event in read_events(seven)].count("resumed exactly") == 2
    chex.assert_trees_all_close(logged_episodes(alone), logged_episodes(seven), rtol=1e-4)
    assert logged_episodes(seven) != logged_episodes(three)
    chex.assert_trees_all_close(saved_state(seven), saved_state(alone), rtol=1e-3, atol=1e-5)
    assert evaluate(three, episodes=1).step == 256


@pytest.mark.parametrize("env", ["CartPole-v1", "gymnax/CartPole-v1"])
def test_runs_with_other_floats_learn_as_they_would_alone(tmp_path, env):
    agent = replace(AGENTS["ppo"], network=NETWORK)
    base = replace(BASE, env=env, agent=agent, schedule_steps=256, evaluate_every=256)
    floats = {"learning_rate": 0.01, "discount": 0.5, "clip": 0.05, "entropy_weight": 0.3}
    plain = replace(base, run_dir=tmp_path / "plain", evaluate_episodes=1)
    other = replace(plain, agent=replace(agent, **floats), run_dir=tmp_path / "other")
    train_many([replace(x, total_steps=128) for x in (plain, other)])
    train_many([other, plain])
    train(replace(other, run_dir=tmp_path / "alone"))
    plain, other, alone = (tmp_path / name for name in ("plain", "other", "alone"))
    chex.assert_trees_all_close(saved_state(other), saved_state(alone), rtol=1e-3, atol=1e-5)
    assert logged_episodes(alone) == logged_episodes(other) != logged_episodes(plain)


@dataclass(frozen=True)
class Pushing(RandomAgent):
    push: float

    def act(self, policy, carry, step, key, *, explore):
        return jnp.full((len(step.reward), self.action.size), self.push), carry, ()


@dataclass(frozen=True)
class PushingConfig:
    push: float
    weights: dict[str, float] = field(default_factory=dict)

    def build(self, spec):
        return Pushing(Plan(2), spec.action, self.push)


def test_each_run_is_scored_with_its_own_floats(tmp_path):
    task = {"env": probe("Uneven"), "env_option": ("box=true",), "max_episode_steps": 1}
    base = replace(BASE, total_steps=8, evaluate_every=8, evaluate_episodes=1, **task)
    configs = [replace(base, agent=PushingConfig(x), run_dir=tmp_path / str(x)) for x in (0.0, 0.5)]
    # The reward is |4 + 2 x| + |-20 + 10 x|.
    assert [result.mean_return for result in train_many(configs)] == [24, 20]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_steps": 2}, "and not in --agent.n-steps"),
        ({"replay": replace(REPLAY, steps_per_update=2.0)}, "share their replay's"),
    ],
)
def test_runs_that_need_other_programs_are_refused(tmp_path, changes, message):
    one = replace(BASE, agent=AGENTS["dqn"], run_dir=tmp_path / "one")
    other = replace(one, agent=replace(one.agent, **changes), run_dir=tmp_path / "other")
    with pytest.raises(InputError, match=message):
        train_many([one, other])
    with pytest.raises(InputError, match="the same folder"):
        train_many([one, replace(one, seed=2)])
    assert not [*tmp_path.iterdir()]


def test_runs_at_different_steps_all_finish_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = replace(BASE, agent=RandomConfig(rollout_length=16))
    train(replace(config, seed=2, total_steps=64))
    with pytest.raises(SystemExit, match="0"):
        run_experiment(config, args=["--seed", "1", "2", "3", "--json"])
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["run_dir"], run["steps"]) for run in runs] == [
        (f"runs/ppo_control/CartPole-v1/seed{seed}", 256) for seed in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("seeds", "settings", "message"),
    [
        ([1, 1], {}, "each seed once"),
        ([1, -2], {}, "seed must be at least 0"),
        ([1, 2], {"lag": 1}, "do not go with --lag"),
    ],
)
def test_what_cannot_train_together_is_refused(tmp_path, seeds, settings, message):
    with pytest.raises(InputError, match=message):
        train_seeds(replace(BASE, run_dir=tmp_path, **settings), seeds)
    assert not any(tmp_path.iterdir())


def test_a_nan_names_its_seed_s_folder(tmp_path):
    task = {"env": probe("Const"), "env_option": ("nan_from=3",), "run_dir": tmp_path}
    with pytest.raises(RunError, match=r"reward of environment 0.*seed5"):
        train_seeds(replace(BASE, agent=RandomConfig(rollout_length=16), **task), [5, 6])


def test_one_seed_s_lost_actions_leave_the_other_exact_and_folders_are_not_mixed_up(tmp_path):
    config = replace(BASE, agent=RandomConfig(rollout_length=16), run_dir=tmp_path)
    train_seeds(config, [1, 2])
    shutil.rmtree(tmp_path / "seed2/actions")
    train_seeds(replace(config, total_steps=320), [1, 2])
    kinds = [read_events(tmp_path / name)[-2].kind for name in ("seed1", "seed2")]
    assert kinds == ["resumed exactly", "resumed afresh"]
    with pytest.raises(InputError, match=r"use --run-dir .*seed1"):
        train(config)
    with pytest.raises(InputError, match="is one run's folder"):
        train_seeds(replace(config, run_dir=tmp_path / "seed1"), [1, 2])


def test_floats_in_a_dict_train_together_unless_they_differ(tmp_path):
    one = replace(BASE, env="Pendulum-v1", agent=PushingConfig(0.0, {"a": 1.0}), total_steps=8)
    other = replace(one, agent=PushingConfig(0.0, {"a": 2.0}), run_dir=tmp_path / "other")
    one = replace(one, run_dir=tmp_path / "one")
    with pytest.raises(InputError, match=r"and not in --agent\.weights\.a"):
        train_many([one, other])
    assert [result.steps for result in train_seeds(one, [1, 2])] == [8, 8]

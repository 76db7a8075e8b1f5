"""Runs on JAX environments, whose iterations share a compiled call."""

import json
from dataclasses import replace
from types import SimpleNamespace

import chex
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import Config, RunError, train, train_seeds
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.td3 import TD3Config
from jaxrl.cli.main import main
from jaxrl.core import ReplayConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events
from jaxrl.testing.trial import logged_episodes, logged_metrics, saved_state
from jaxrl.training.iteration import Fused
from tests.conftest import TINY_PPO
from tests.jax_probes import Const

# 64 steps do not hold a whole number of updates, and the buffer wraps.
TINY_DQN = DQNConfig(
    rollout_length=16,
    network=NetworkConfig(hidden_sizes=(8,)),
    replay=ReplayConfig(
        capacity=300, batch_size=8, warm_up_steps=100, steps_per_update=5, prioritised=True
    ),
)


def config_of(agent, run_dir, **settings):
    defaults = {"env": "gymnax/CartPole-v1", "num_envs": 4, "total_steps": 1280, "log_every": 300}
    quiet = {"schedule_steps": 1280, "checkpoint_every": 10**9, "tensorboard": False}
    return Config(agent=agent, run_dir=run_dir, **defaults | quiet | settings)


def timeless_metrics(run_dir):
    clock = "seconds", "steps_per_second"
    return [{k: x for k, x in row.items() if k not in clock} for row in logged_metrics(run_dir)]


@pytest.fixture
def calls(monkeypatch):
    """The steps at which fused calls begin."""
    steps, run = [], Fused.run
    monkeypatch.setattr(Fused, "run", lambda *x: steps.append(x[2]) or run(*x))
    return steps


@pytest.mark.parametrize("agent", [TINY_PPO, TINY_DQN], ids=["ppo", "dqn"])
def test_neither_the_iterations_in_a_call_nor_a_stop_change_the_result(tmp_path, calls, agent):
    one, seven = tmp_path / "one", tmp_path / "seven"
    train(config_of(agent, one, iterations_per_call=1))
    assert len(calls) == 20
    for total_steps in 640, 1280:
        train(config_of(agent, seven, iterations_per_call=7, total_steps=total_steps))
    # The quick iterations of a warm-up do not share a call with those that learn.
    assert calls[20:] == [0, *([64, 512] if agent is TINY_DQN else [448]), 640, 1088]

    chex.assert_trees_all_equal(saved_state(one), saved_state(seven))
    assert logged_episodes(one) == logged_episodes(seven) != []
    assert timeless_metrics(one) == timeless_metrics(seven)
    assert "resumed exactly" in [event.kind for event in read_events(seven)]
    assert not (seven / "actions").exists()


def test_seeds_that_train_together_play_as_they_do_alone(tmp_path):
    train_seeds(config_of(TINY_PPO, tmp_path / "both", total_steps=256), [1, 2])
    train(config_of(TINY_PPO, tmp_path / "alone", total_steps=256, seed=2))
    first, second = (logged_episodes(tmp_path / f"both/seed{seed}") for seed in (1, 2))
    assert first != second == logged_episodes(tmp_path / "alone")
    states = map(saved_state, (tmp_path / "both/seed2", tmp_path / "alone"))
    chex.assert_trees_all_close(*states, atol=1e-4)


def test_a_call_stops_for_scores_and_checkpoints_and_the_run_is_filmed_and_exported(tmp_path):
    settings = {"evaluate_every": 500, "evaluate_episodes": 1, "checkpoint_every": 700}
    run = tmp_path / "run"
    train(config_of(TINY_PPO, run, iterations_per_call=7, keep_checkpoints="all", **settings))
    assert sorted(Checkpoints(run).steps()) == [0, 512, 704, 1024, 1280]

    jaxrl.evaluate(run, episodes=1, video=True, out=tmp_path / "scored")
    assert len(list((tmp_path / "scored").rglob("*.mp4"))) == 1
    episodes = jaxrl.rollout(str(run), episodes=2, flatten=True)
    np.testing.assert_array_equal(episodes.rewards, 1)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", str(run), "--out", str(tmp_path / "policy.zip")])
    assert (tmp_path / "policy.zip").stat().st_size


@pytest.mark.parametrize(("first", "second"), [("device", "host"), ("host", "device")])
def test_either_replay_goes_on_from_the_other(tmp_path, first, second):
    config = config_of(TINY_DQN, tmp_path, iterations_per_call=7)
    train(replace(config, replay_on=first, total_steps=640))
    train(replace(config, replay_on=second))
    assert json.loads((tmp_path / "config.json").read_text())["replay_on"] == second
    assert f"Replay moves from the {first} to the {second}" in read_events(tmp_path)[-2].detail
    assert logged_metrics(tmp_path)[-1]["updates"] == (1280 - 100) // 5


class TurnsToNaN(Const):
    def pay(self, action, time, cue):
        return jnp.where(time == 40, jnp.nan, 1.0)


class ScoresNaN(TurnsToNaN):
    def step(self, state, action, key):
        state, obs, reward, *ends, _ = super().step(state, action, key)
        return state, obs, 1.0, *ends, {"raw_reward": reward}


@pytest.mark.parametrize("name", ["TurnsToNaN", "ScoresNaN"])
def test_nan_within_a_call_names_its_iteration_and_keeps_the_checkpoint(tmp_path, name):
    task = {"env": f"{__name__}:{name}", "backend": "jax", "env_option": {"length": 99}}
    with pytest.raises(RunError, match="reward of environment 0, between steps 128 and 192"):
        train(config_of(TINY_PPO, tmp_path, iterations_per_call=7, **task))
    assert Checkpoints(tmp_path).steps() == [0]


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": replace(TINY_DQN, exploration="parameter-noise", target_period=50)},
        {
            "agent": TD3Config(rollout_length=16, network=TINY_DQN.network, replay=TINY_DQN.replay),
            "env": "gymnax/Pendulum-v1",
            "replay_on": "host",
        },
    ],
    ids=["dqn", "td3-host"],
)
def test_a_gpu_s_forms_without_branches_learn_the_same(tmp_path, monkeypatch, settings):
    config = config_of(**settings, run_dir=tmp_path / "cpu", total_steps=640)
    train(config)
    monkeypatch.setattr("jaxrl.ops.loops.switch", SimpleNamespace(on_gpu=lambda: True))
    train(replace(config, run_dir=tmp_path / "fixed"))
    chex.assert_trees_all_close(*(saved_state(tmp_path / x) for x in ("cpu", "fixed")), atol=1e-5)

"""What an evaluation, a loaded policy and an export do when no flag is given."""

import json
import zipfile
from dataclasses import replace

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import InputError
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import evaluate, export
from jaxrl.evaluation import curve
from jaxrl.evaluation.result import mean_interval
from jaxrl.runs.checkpoints import Checkpoints
from tests.conftest import TINY_PPO
from tests.research import python
from tests.user_envs import Doors


class Corridor(gymnasium.Env):
    """Sutton and Barto's example 13.1. All places look alike, and the second swaps the actions."""

    observation_space, action_space = spaces.Box(0, 1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.ones(1), {}

    def step(self, action):
        self.place = max(self.place + (1 if action != (self.place == 1) else -1), 0)
        return np.ones(1), -1.0, self.place == 3, False, {}


def test_a_policy_that_gets_stuck_is_scored_as_it_was_trained(run, capsys):
    folder = run(env=Corridor, max_episode_steps=60, evaluate_every=128)
    fixed, auto, sampled = (
        jaxrl.evaluate(folder, episodes=10, actions=x, trust=True)
        for x in ("deterministic", "auto", "sampled")
    )
    assert fixed.mean_return == -60 and "gets stuck" in capsys.readouterr().err
    assert (auto.actions, auto.returns) == ("sampled", sampled.returns) and auto.mean_return > -30
    assert Checkpoints(folder).record(128).evaluation > -30
    drawn = jaxrl.evaluate(folder, episodes=10, trajectories=True, trust=True)
    assert drawn.returns == auto.returns


def test_a_policy_samples_among_pictures_and_is_fixed_where_that_does_no_harm(run, tmp_path):
    assert jaxrl.evaluate(run(), episodes=10, max_episode_steps=5).actions == "deterministic"
    folder = run(env="CoinrunEasy-v0", num_envs=1, total_steps=16, run_dir=tmp_path / "coinrun")
    assert jaxrl.evaluate(folder, episodes=1, max_episode_steps=5).actions == "sampled"
    assert jaxrl.load(folder).inference.actions == "sampled"


def test_no_interval_rests_on_repeated_episodes(run, capsys):
    task = {"env": "gymnax/Breakout-MinAtar", "env_option": "sticky_actions=0"}
    evaluate.run([str(run(**task)), "--episodes", "20", "--actions", "deterministic"])
    assert "so there is no interval" in (said := capsys.readouterr().out) and "95%" not in said
    values = [1.0, 1.0, 2.0, 6.0]
    assert np.ptp(mean_interval(values, 3)) == pytest.approx(
        2 * 4.3027 * np.std(values, ddof=1) / 3**0.5, 1e-4
    )


def test_a_recording_does_not_hold_the_episodes_that_score_a_clone(run, tmp_path):
    folder, demos = run(), tmp_path / "demos"
    seeds = [
        jaxrl.evaluate(folder, episodes=1, **x).seed
        for x in ({}, {"record": demos}, {"record": demos, "seed": 0})
    ]
    assert seeds == [0, 2, 0]


@pytest.mark.parametrize("keep", [None, 1])
def test_follow_names_each_checkpoint_that_it_missed(run, monkeypatch, capsys, keep):
    def train_on(_):
        run(total_steps=512, **settings)
        is_training.clear()

    settings, is_training = {"checkpoint_every": 64, "keep_checkpoints": keep}, [True]
    folder = run(total_steps=64, **settings)
    monkeypatch.setattr(curve, "is_training", lambda _: bool(is_training))
    monkeypatch.setattr(
        curve.time, "sleep", lambda x: train_on(x) if x == curve.POLL_SECONDS else None
    )
    result, said = jaxrl.evaluate(folder, follow=True, episodes=1), capsys.readouterr().err
    assert sorted([x.step for x in result.curve] + result.missed) == [*range(64, 513, 64)]
    assert result.missed and all(f"step {step} is missed" in said for step in result.missed)


@pytest.mark.parametrize("settings", [{"checkpoint_every": 64}, {"evaluate_every": 64}])
def test_a_callback_loads_the_checkpoint_of_its_own_step(run, settings):
    def load(progress):
        loaded.append((progress.step, jaxrl.load(progress.run_dir).step))

    loaded = []
    run(load, **settings)
    assert loaded == [(0, 0), (64, 64), (128, 128)]


def test_a_loaded_policy_s_weights_cannot_be_changed_in_vain(run):
    params = jaxrl.load(run()).params
    key = next(x for x in params if x.endswith("kernel"))
    with pytest.raises(ValueError, match="immutable"):
        params[key] = np.zeros_like(params[key])
    with pytest.raises(ValueError, match="read-only"):
        params[key][:] = 0


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_blank_rows_of_an_export_draw_numbers_of_their_own(run, tmp_path, env):
    export.run([str(run(env=env)), "--actions", "sampled", "--out", str(tmp_path / "policy.zip")])
    with zipfile.ZipFile(tmp_path / "policy.zip") as archive:
        about = json.loads(archive.read("about.json"))
        policy = jax.jit(jax.export.deserialize(bytearray(archive.read("policy.jaxexport"))).call)
    obs = np.zeros((5, *about["spec"]["obs"]["shape"]), np.float32)
    memory, actions = np.zeros((5, about["memory_size"]), np.uint32), []
    for time in range(40):
        memory = np.array(memory)
        memory[:, 2] *= time != 20  # the next episode
        action, memory, _ = policy(obs, memory)
        actions.append(np.ravel(action))
    assert len(np.unique(np.hstack(np.split(np.array(actions), 2)), axis=1).T) == 10


def test_messages_name_the_true_cause(run, tmp_path, capsys):
    with pytest.raises(InputError, match="trust=True"):
        jaxrl.load(run(env=Doors, agent=RandomConfig(rollout_length=16), run_dir=tmp_path / "own"))
    for env, limit in ("CartPole-v1", 500), ("Pendulum-v1", 200):
        jaxrl.evaluate(run(env=env, run_dir=tmp_path / env), episodes=1)
        assert f"at most {limit} steps" in capsys.readouterr().err


def test_small_scores_keep_their_digits(run):
    def tiny():
        return gymnasium.wrappers.TransformReward(Doors(), lambda _: 0.00011 / 3)

    folder = run(env=tiny, agent=replace(TINY_PPO))
    for line in f"jaxrl evaluate {folder} --trust --episodes 2", f"jaxrl status {folder}":
        assert " 0.000110" in python(line).said

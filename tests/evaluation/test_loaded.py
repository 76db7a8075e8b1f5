import csv
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image

import jaxrl
from jaxrl import InputError, TransformConfig
from jaxrl.agents.cem import CEMConfig
from jaxrl.agents.hiro import HIROConfig
from jaxrl.agents.ppo import PPOConfig
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import State
from jaxrl.envs.seeds import Stream, derive_seed
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing import probe

RECURRENT = PPOConfig(
    rollout_length=16, epochs=1, network=NetworkConfig(hidden_sizes=(8,), memory="lstm")
)


def test_a_loaded_policy_in_a_plain_loop_plays_the_evaluator_s_episodes(run):
    """With memory, stacked frames, repeated actions and scaled bounds."""
    transform = TransformConfig(frame_stack=2, action_repeat=3, action_high=(1.0,))
    run_dir = run(env="Pendulum-v1", backend="gymnasium", agent=RECURRENT, transform=transform)
    expected = jaxrl.evaluate(run_dir, episodes=3, actions="sampled").returns
    seeds = [derive_seed(0, Stream.EVALUATION_ENVS, number) for number in range(3)]

    policy, env, returns = jaxrl.load(run_dir, actions="sampled"), gymnasium.make("Pendulum-v1"), []
    for seed in seeds:
        (obs, _), total = env.reset(seed=seed), 0
        for time in range(200):
            obs, reward, *_ = env.step(policy(obs, first=time == 0))
            total += reward
        returns.append(total)
    assert returns == pytest.approx(expected, rel=1e-5) and policy.extras["value"].shape == ()

    policy, envs = jaxrl.load(run_dir, actions="sampled"), gymnasium.make_vec("Pendulum-v1", 3)
    (obs, _), totals = envs.reset(seed=seeds), 0
    for _ in range(200):
        obs, reward, *_ = envs.step(policy(obs))
        totals += reward
    assert totals == pytest.approx(expected, rel=1e-5)
    for wrong in np.zeros(4), {"a": 1}, np.full(3, np.nan):
        with pytest.raises(InputError, match="observation"):
            policy(wrong)


def test_memory_restarts_after_a_lost_life_as_it_does_in_training(run):
    policy = jaxrl.load(run(env="Breakout-ram", agent=RECURRENT, total_steps=1))
    values = []
    for lives in 5, 5, 4, 4, 4:
        policy(np.full(128, 99, np.uint8), lives=lives)
        values.append(policy.extras["value"])
    assert values[3:] == values[:2] and len(set(values[:3])) == 3


def test_a_policy_that_is_none_is_not_taken_for_a_removed_checkpoint(run, monkeypatch):
    monkeypatch.setattr(RandomAgent, "init", lambda self, key: State(None, None))
    run_dir = run(agent=RandomConfig(rollout_length=1), total_steps=1)
    assert jaxrl.load(run_dir).step == 4
    assert jaxrl.evaluate(run_dir, checkpoint="all", episodes=1).curve[-1].step == 4


def test_rollouts_of_a_plain_function_padded_and_flattened():
    task = jaxrl.Task(env=probe("Uneven"))
    padded = jaxrl.rollout(lambda obs: 6, task, episodes=6, discount=0.5, max_episode_steps=3)
    assert set(padded.lengths) == {1, 3} and padded.observations.shape == (6, 3, 1)
    for index, length in enumerate(padded.lengths):
        assert padded.discounted_returns[index].tolist() == {1: [6, 0, 0], 3: [10.5, 9, 6]}[length]
        assert padded.truncated[index].tolist() == [t == length - 1 for t in range(3)]
    assert (padded.returns == 6 * padded.lengths).all() and not padded.terminated.any()
    flat = jaxrl.rollout(lambda obs: 6, task, episodes=6, max_episode_steps=3, flatten=True)
    assert flat.actions.tolist() == padded.actions[padded.mask].tolist() == [6] * sum(flat.lengths)


def test_rows_line_up_and_hold_the_environment_s_info():
    count = jaxrl.rollout(lambda obs: 5 + int(obs[2]) % 3, probe("Count"), flatten=True)
    assert (count.actions == 5 + count.observations[:, 2] % 3).all()
    assert count.final_observations[0, 2] == 5
    cheetah = jaxrl.rollout(lambda obs: np.full(6, 9.0), "HalfCheetah", max_episode_steps=5)
    assert (cheetah.actions == 1).all()
    speed = np.diff(cheetah.info["x_position"][0]) / 0.05
    np.testing.assert_allclose(speed, cheetah.info["x_velocity"][0, 1:], atol=1e-6)
    assert jaxrl.rollout(lambda obs: 0, "CartPole").terminated[0, -1]


@pytest.mark.parametrize("action", [2, 0.5, None, [0, 1], np.nan])
def test_an_illegal_action_never_reaches_envpool(action):
    with pytest.raises(InputError, match="not an action of Discrete"):
        jaxrl.rollout(lambda obs: action, "CartPole")


@pytest.mark.parametrize(
    ("agent", "extras"),
    [
        (HIROConfig(rollout_length=4), {"subgoal", "phase"}),
        (RECURRENT, {"value", "log_prob"}),
        (CEMConfig(), set()),
    ],
    ids=["hiro", "lstm", "cem"],
)
def test_saved_trajectories_and_plots_are_those_of_the_scored_episodes(run, agent, extras):
    run_dir = run(env="PointMaze_UMazeDense-v3", agent=agent, max_episode_steps=12, total_steps=1)
    result = jaxrl.evaluate(run_dir, episodes=2, trajectories=True, plots=True)
    episodes = jaxrl.rollout(run_dir, episodes=2)
    assert episodes.returns.tolist() == result.returns and set(episodes.extras) == extras
    stem = Path(result.out, "episode-001")
    arrays, rows = np.load(f"{stem}.npz"), list(csv.DictReader(stem.with_suffix(".csv").open()))
    assert arrays["format_version"] == 1 and "info.success" in arrays
    assert {f"extras.{name}" for name in extras} <= set(arrays)
    place = episodes.observations["achieved_goal"][1]
    np.testing.assert_array_equal(arrays["observations.achieved_goal"], place)
    assert [np.float32(row["observations.achieved_goal.1"]) for row in rows] == list(place[:, 1])
    assert np.std(Image.open(f"{stem}.png")) > 5

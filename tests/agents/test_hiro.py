from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.agents import hiro
from jaxrl.agents.hiro import HIRO, Extras, HIROConfig, LevelConfig
from jaxrl.agents.td3 import TD3
from jaxrl.core import Box, Spec, TimeStep, Trajectory
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing.trial import extra, rollout

KEY = jax.random.key(0)
LEVEL = LevelConfig(network=NetworkConfig(hidden_sizes=(8,)))
CONFIG = HIROConfig(subgoal_period=3, subgoal_range=5.0, high=LEVEL, low=LEVEL)
SPEC = Spec(dict.fromkeys(hiro.GOAL_KEYS, Box((2,))), Box((2,)), 1)
AGENT = HIRO(CONFIG, SPEC, lambda obs: obs)


def window(places, subgoals, action, last, phase=None):
    """Each argument is [rows, B, ...]."""
    reward = np.arange(len(last), dtype="f")[:, None] + 0 * last
    obs = dict.fromkeys(hiro.GOAL_KEYS, np.float32(places))
    steps = TimeStep(obs, reward, np.roll(last, 1, axis=0), last, last & False)
    extras = Extras(np.float32(subgoals), phase)
    return jax.device_put(Trajectory(steps, action, extras, None, np.ones(last.shape[1], "f")))


def test_the_goal_transition_and_the_intrinsic_reward_by_hand():
    move = np.array([0.0, 0]), np.array([3.0, 4]), np.array([3.0, 0])
    assert hiro.goal_transition(*move).tolist() == [0, 4]
    assert hiro.intrinsic_reward(*move) == -4
    batch = window([[[0, 0]], [[3, 0]]], [[[3, 4]]], np.zeros((1, 1, 2)), np.zeros((2, 1), bool))
    steps = AGENT.low_batch(batch, 0).steps
    assert steps.obs[1][:, 0].tolist() == [[3, 4], [0, 4]]
    assert steps.reward[1] == -4 - -5


def test_relabelling_equals_a_plain_loop_and_the_goal_that_produced_the_actions_wins(plain):
    rng, low = np.random.default_rng(0), plain.scrambled(AGENT.init(KEY).policy.low, 0)
    places = np.cumsum(rng.uniform(-1, 1, (4, 12, 2)), axis=0)
    original, last = rng.uniform(-5, 5, (12, 2)), np.zeros((4, 12), bool)
    last[2, ::3] = True
    change = places[np.where(last[2], 2, 3), np.arange(12)] - places[0]

    def actions(goal):
        x = np.concatenate([places[:3], (places[0] + goal - places[:3]) / 5], axis=-1)
        return np.tanh(plain.head(low.actor["params"], x))

    def relabel(action):
        action = np.where(last[:3, :, None], 99, action).astype("f")  # what a reset ignored
        batch = window(places, [original] * 3, action, last)
        return jax.jit(AGENT.relabel)(low, batch, KEY)

    for goal in original, change:
        np.testing.assert_allclose(relabel(actions(goal)), goal, atol=1e-5)
    taken = rng.uniform(-1, 1, (3, 12, 2))
    drawn = change + 2.5 * np.asarray(jax.random.normal(KEY, (8, 12, 2)))
    candidates = np.clip([original, change, *drawn], -5, 5)
    errors = [(((actions(g) - taken) ** 2).sum(-1) * ~last[:3]).sum(0) for g in candidates]
    np.testing.assert_allclose(
        relabel(taken), candidates[np.argmin(errors, 0), range(12)], atol=1e-5
    )


def test_the_high_level_learns_from_the_first_whole_segment_of_each_window(monkeypatch):
    phase = np.array([[0, 1, 2, 0, 1, 2], [1, 2, 0, 1, 2, 0], [1, 2, 0, 0, 1, 2]]).T
    last = np.zeros((7, 3), bool)
    last[2, 2] = True
    batch = window(np.zeros((7, 3, 2)), np.ones((6, 3, 2)), np.zeros((6, 3, 2)), last, phase)

    def learn(self, state, batch, progress, key):
        return state, {}, batch.steps.reward  # the row numbers

    monkeypatch.setattr(TD3, "learn", learn)
    rows = jax.jit(AGENT.learn)(AGENT.init(KEY), batch, 0.0, KEY)[2]
    assert rows.T.tolist() == [[0, 1, 2, 3], [2, 3, 4, 5], [3, 4, 5, 6]]


def test_subgoals_are_set_every_c_steps_and_at_each_start_and_point_at_one_place(run):
    agent = replace(CONFIG, rollout_length=10)
    batch, _ = rollout(
        run(env="PointMaze_UMaze-v3", agent=agent, max_episode_steps=4, total_steps=1)
    )
    assert extra(batch.extras, "phase")[:, 0].tolist() == [0, 1, 2, 0, 1] * 2
    target = batch.steps.obs["achieved_goal"][:-1] + extra(batch.extras, "subgoal")
    moved = np.abs(np.diff(target, axis=0)).max(axis=(1, 2)) > 1e-5
    assert (np.flatnonzero(moved) + 1).tolist() == [3, 5, 8]


def test_a_task_without_goals_is_refused():
    with pytest.raises(InputError, match="achieved_goal"):
        CONFIG.build(replace(SPEC, obs=Box((2,))))

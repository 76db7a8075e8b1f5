from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxrl import InputError, Task, TransformConfig
from jaxrl.core import Box, Spec, TimeStep, Trajectory
from jaxrl.data import hindsight
from jaxrl.envs import ids
from jaxrl.envs.goals import Goals, goals_of
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.runs.folder import read_manifest
from jaxrl.testing import Trial
from jaxrl.testing.trial import saved_state
from tests.candidates import CANDIDATES
from tests.data.buffers import KINDS, Filled

ENVS, WINDOW = 3, 2
SPACES = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box((2,)))


def judge(achieved, desired, info):
    return -abs(achieved - desired)[:, 0], (achieved == desired)[:, 0]


def stream(length, seed):
    """Steps that achieve 1000 x environment + row. Some episodes end at their goal."""
    rng = np.random.default_rng(seed)
    last = rng.random((length, ENVS)) < 0.25
    last[0], last[1:] = False, last[1:] & ~last[:-1]
    achieved = (np.arange(length)[:, None] + 1000 * np.arange(ENVS))[..., None].astype("f")
    terminal = last & (rng.random(last.shape) < 0.6)
    desired = np.where((terminal & (rng.random(last.shape) < 0.5))[..., None], achieved, -5)
    reward = 2 * -abs(achieved - desired)[..., 0] + rng.integers(3, size=last.shape)
    obs = {"achieved_goal": achieved, "desired_goal": desired}
    return TimeStep(obs, reward.astype("f"), np.roll(last, 1, axis=0), last, terminal)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("strategy", "prioritised"), [("future", False), ("final", True)])
def test_relabelling_equals_a_plain_loop_across_laps_and_a_resume(kind, strategy, prioritised):
    steps = stream(42, seed=1)

    def rollout(start, length=5):
        rows = jax.tree.map(lambda x: x[start : start + length + 1], steps)
        return Trajectory(rows, np.zeros((length, ENVS), "f"), (), None, np.ones(ENVS, "f"))

    depths, goals = dict.fromkeys(steps.obs, 1), Goals(judge, reward_scale=2.0)
    settings = {"hindsight": strategy, "prioritised": prioritised}
    replay = Filled(kind, rollout(0, 1), depths, 20 * ENVS, WINDOW, goals, **settings)
    for start in 0, 5, 10, 15, 20, 25, 31, 36:
        replay.continues &= start != 31  # fresh episodes, which cut those of row 30 short
        replay.add(rollout(start), np.zeros((5, ENVS), bool))
    steps.last[30] = True
    sample = replay.sample((2, 1500))
    found = replay.gather(*sample).steps
    sample = jax.tree.map(np.ravel, sample)
    offset = replay.starts.start - replay.cursor.first
    assert sample.to_goal.astype(bool).mean() == pytest.approx(0.8, abs=0.02)

    places = []
    for index, (row, env, _, to_goal) in enumerate(zip(*sample, strict=True)):
        row += offset
        end = next((t for t in range(row, 42) if steps.last[t, env]), 41)
        assert to_goal in ([0, end - row] if strategy == "final" else range(end - row + 1))
        places += [(to_goal - 0.5) / (end - row)] * bool(to_goal)
        expected = jax.tree.map(lambda x, r=row, e=env: x[r : r + WINDOW + 1, e].copy(), steps)
        for t in range(min(WINDOW, end - row) + 1 if to_goal else 0):
            place, old = (x[t, 0] for x in expected.obs.values())
            expected.obs["desired_goal"][t] = new = 1000 * env + row + to_goal
            if t:
                expected.reward[t] += 2 * (abs(place - old) - abs(place - new))
                expected.terminal[t] = place == new or (expected.terminal[t] and place != old)
                expected.last[t] |= expected.terminal[t]
        own = jax.tree.map(lambda x, i=index: x[i // 1500, :, i % 1500], found)
        assert all(jax.tree.leaves(jax.tree.map(np.array_equal, own, expected))), index
    if strategy == "future":
        assert np.mean(places) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("FetchReach-v4", {"distance_threshold": 0.1}),
        ("FetchPushDense-v4", {}),
        ("PointMaze_UMaze-v3", {"continuing_task": False}),
        ("PointMaze_OpenDense-v3", {}),
        ("parking-v0", {}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("FetchSlide-v4", {"distance_threshold": 0.4}),
                ("FetchPickAndPlaceDense-v4", {}),
                ("HandReach-v3", {"distance_threshold": 0.1}),
                ("PointMaze_Open-v3", {"reset_target": True}),
                ("parking-parked-v0", {}),
                ("parking-ActionRepeat-v0", {}),
                ("AntMaze", {}),
            ]
        ),
    ],
)
def test_our_rewards_and_endings_are_the_simulator_s(env, options):
    task = ids.resolve(Task(env=env, env_option=options, log_info=("crashed",) * ("park" in env)))
    rule, rng = goals_of(task, find_spec(task, 1)), np.random.default_rng(0)
    count, length = (64, 400) if "park" in env else (16, 300) if "Point" in env else (2, 100)
    with closing(make_pool(task, range(count))) as pool:
        pool.reset()
        actions = rng.uniform(-1, 1, (length, count, pool.actions.space.size)).astype("f")
        if "Point" in env:  # which needs a steady push to get anywhere
            actions = np.repeat(actions[::30], 30, axis=0)
        legal = pool.actions.legalise(actions.reshape(length * count, -1), None)
        played = [
            pool.step(x) for x in np.split(np.array(legal, pool.actions.native.dtype), length)
        ]
    played = jax.tree.map(lambda *x: np.stack(x), *played)
    moved = ~(played.terminated | played.truncated)[:-1]
    played = jax.tree.map(lambda x: x[1:][moved], played)
    reward, ends = rule.judge(played.obs["achieved_goal"], played.obs["desired_goal"], None)
    crashed = played.logged["crashed"] > 0 if played.logged else False
    np.testing.assert_allclose(reward - 5 * crashed, played.reward, atol=1e-4)
    assert (played.terminated == (ends | crashed))[~played.truncated].all()
    assert len(set(played.reward)) > 1 and (ends is False or ends.any())


class Reach(gymnasium.Env):
    """One move, to where the action says."""

    action_space = place = spaces.Box(-1, 1, (4,))
    observation_space = spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.7, 0.7, 4)
        return self.seen(np.zeros(4)), {}

    def step(self, action):
        reward = self.compute_reward(action, self.goal, {})
        return self.seen(action), reward, False, True, {}

    def seen(self, place):
        return {"observation": np.zeros(4), "achieved_goal": place, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return np.exp(-np.linalg.norm(achieved - desired, axis=-1))


class JaxReach:
    action_space, observation_space = Reach.action_space, Reach.observation_space

    def reset(self, key):
        goal = jax.random.uniform(key, (4,))
        return goal, dict.fromkeys(self.observation_space, goal)

    def step(self, goal, action, key):
        obs = {"observation": goal, "achieved_goal": action, "desired_goal": goal}
        return goal, obs, self.compute_reward(action, goal, {}), False, True, {}

    def compute_reward(self, achieved, desired, info):
        return jnp.exp(-jnp.linalg.norm(achieved - desired))


class Unbatched(Reach):
    def __init__(self, radius=0.1):
        self.radius = radius

    def compute_reward(self, achieved, desired, info):
        return 1.0 if np.linalg.norm(achieved - desired) < self.radius else info.get("cost", 0.0)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < self.radius)


def test_methods_for_one_goal_are_called_for_each_and_see_the_run_s_parameters():
    task = ids.resolve(Task(env=f"{__name__}:Unbatched", env_param={"radius": 3}))
    achieved = np.float32([[0, 0, 0, 2], [0, 0, 0, 4]])
    found = goals_of(task, find_spec(task, 1)).judge(achieved, 0 * achieved, {"cost": [7, -7]})
    np.testing.assert_array_equal(found, [[1, -7], [True, False]])


def test_hiro_s_windows_keep_their_endings():
    assert CANDIDATES["hiro"].agent.build(Spec(SPACES, Box((2,)), 1)).plan.keeps_endings
    steps, goals = jax.tree.map(lambda x: x[:3], stream(9, 1)), Goals(judge, moves_endings=False)
    goal, everywhere = steps.obs["achieved_goal"][1:2], np.ones((1, ENVS), bool)
    kept = hindsight.relabel(np, goals, steps, goal, everywhere)
    moved = hindsight.relabel(np, Goals(judge), steps, goal, everywhere)
    assert (kept.last == steps.last).all() and (moved.last != steps.last).any()


class ReadsInfo(Reach):
    def compute_reward(self, achieved, desired, info):
        return np.array([x["cost"] for x in info])


class Silent(Reach):
    compute_reward = None


def in_hindsight(name, tmp_path):
    agent = CANDIDATES[name].agent
    agent = replace(agent, replay=replace(agent.replay, hindsight="future"))
    return Trial(replace(CANDIDATES[name], agent=agent), tmp_path)


GYMNASIUM, JAX = {"env": f"{__name__}:Reach"}, {"env": f"{__name__}:JaxReach", "backend": "jax"}


@pytest.mark.parametrize(
    ("name", "task", "place"),
    [
        ("sac", GYMNASIUM, "host"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("td3", {"env": "PointMaze_UMaze-v3", "max_episode_steps": 20}, "device"),
                ("ddpg", JAX, "device"),
                ("sac", JAX | {"replay_on": "host"}, "host"),
                ("xqc", {"env": "parking-v0", "replay_on": "host"}, "host"),
                ("hiro", {"env": "PointMaze_UMaze-v3"}, "device"),
            ]
        ),
    ],
)
def test_every_kind_of_run_relabels_and_resumes_exactly(tmp_path, monkeypatch, name, task, place):
    monkeypatch.setattr(hindsight, "relabel", relabel := Mock(wraps=hindsight.relabel))
    trial, task = in_hindsight(name, tmp_path), task | {"schedule_steps": 512}
    unbroken = trial.train(task, "unbroken", total_steps=512)
    for steps in 256, 512:
        resumed = trial.train(task, total_steps=steps)
    chex.assert_trees_all_equal(saved_state(resumed), saved_state(unbroken))
    assert relabel.called and read_manifest(resumed).replay_on == place


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"env": "Pendulum-v1"}, "achieved_goal and a desired_goal"),
        ({"env": "HandManipulateEgg-v1"}, "knows the rewards of Fetch"),
        ({"env": f"{__name__}:ReadsInfo"}, "--log-info cost"),
        ({"env": f"{__name__}:Silent"}, "a method compute_reward"),
        (GYMNASIUM | {"replay_on": "device"}, "--replay-on host"),
        (GYMNASIUM | {"transform": TransformConfig(action_repeat=2)}, "action-repeat"),
    ],
)
def test_what_cannot_be_relabelled_is_refused_before_a_folder_is_made(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        in_hindsight("sac", tmp_path).train(task)
    assert not (tmp_path / "run").exists()

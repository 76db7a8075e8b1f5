"""With no further flag, an environment is played rightly, or is refused with the cause."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv, VectorEnv

import jaxrl
from jaxrl import InputError, Task, TransformConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.cli import export
from jaxrl.envs import ids
from jaxrl.envs.goals import goals_of
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.runs.events import read_events
from jaxrl.runs.folder import read_manifest
from jaxrl.testing.trial import logged_episodes
from tests.candidates import DQN, SAC
from tests.user_envs import Doors

RANDOM = RandomConfig(rollout_length=16)


def opened(env, seeds=(1, 2), **settings):
    return closing(make_pool(ids.resolve(Task(env=env, **settings)), seeds))


def test_metaworld_shows_its_goal_and_vizdoom_has_discrete_actions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options, shown in ((), True), ("partially_observable=true", False):
        with opened("MetaWorld/Push-v3", env_option=options) as pool:
            assert pool.reset().obs[:, -3:].any() == shown
    for env, count in ("D1Basic-v1", 6), ("TakeCover-v1", 3):
        assert find_spec(ids.resolve(Task(env=env)), 1).action.sizes == (count,)


@pytest.mark.parametrize("env", ["Taxi", "Taxi-v4"])
def test_taxi_has_its_mask_on_either_back_end(run, env):
    rows = logged_episodes(run(env=env, agent=RANDOM, max_episode_steps=15))
    assert {row["return"] for row in rows} == {-15}  # an illegal pick-up costs 10


def as_release_0_1(folder, **stored):
    manifest = json.loads((path := folder / "config.json").read_text())
    del manifest["starts"], manifest["interface"]
    path.write_text(json.dumps(manifest | {"config": manifest["config"] | stored}))


@pytest.mark.parametrize(
    ("env", "then"),
    [
        ("MetaWorld/Reach-v3", {"env_option": ("partially_observable=true",)}),
        ("gymnax/Breakout-MinAtar", {"env_option": ("sticky_actions=0",)}),
        ("D1Basic-v1", {"env_option": ("use_combined_action=false",)}),
        ("Taxi-v3", {"action_masks": "off"}),
    ],
)
def test_a_stored_run_keeps_the_default_that_it_trained_with(run, monkeypatch, tmp_path, env, then):
    monkeypatch.chdir(tmp_path)
    task = {"env": env, "agent": RANDOM, "max_episode_steps": 10, "num_envs": 1, "total_steps": 16}
    score = jaxrl.evaluate(folder := run(**task | then), episodes=1).returns
    as_release_0_1(folder, env_option=[], action_masks="auto")
    assert jaxrl.evaluate(folder, episodes=1).returns == score
    run(**task | {"total_steps": 32})
    assert read_events(folder)[-2].kind == "resumed exactly"
    stored = read_manifest(folder).config
    assert all(stored[name] in (value, [*value]) for name, value in then.items())


@pytest.mark.parametrize("game", ["SpaceInvaders", "Breakout"])
def test_minatar_repeats_a_tenth_of_the_actions(game):
    def games(**settings):
        with opened(f"gymnax/{game}-MinAtar", range(200), **settings) as pool:
            pool.reset()
            return pool.step(np.ones(200, np.int32)).obs  # left. The last action is none

    plain, sticky = games(env_option="sticky_actions=0"), games()
    place = (slice(None), slice(None), slice(None), 0)  # of the paddle or the cannon
    assert len(np.unique(plain[place], axis=0)) == 1
    assert 8 <= (sticky[place] != plain[place]).any(axis=(1, 2)).sum() <= 35


class Five(VectorEnv):
    """Episodes of five steps, and no word on when it resets."""

    single_observation_space, single_action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def __init__(self, num_envs, same_step=True, sign="reward"):
        self.num_envs, self.same_step, self.sign = num_envs, same_step, sign

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.x = 0, self.np_random.random(self.num_envs)
        return self.observe(), {}

    def observe(self):
        seen = self.x if self.sign == "action" else np.full(self.num_envs, self.time)
        return np.stack([seen, self.x], axis=1)

    def step(self, action):
        none = np.zeros(self.num_envs, bool)
        if self.time == 5:
            return self.reset()[0], none * 0.0, none, none, {}
        self.time, self.x = self.time + 1, self.x + action * (self.sign == "action")
        over = none | (self.time == 5)
        if self.same_step and self.time == 5:
            self.reset()
        info = {"terminal_observation": self.x} if self.sign == "info" and over.any() else {}
        return self.observe(), 1.0 * (over | (self.sign == "reward")), over, none, info


@pytest.mark.parametrize("sign", ["reward", "info", "start", "action"])
def test_a_vector_that_resets_in_the_same_step_and_does_not_say_so_is_refused(run, tmp_path, sign):
    with pytest.raises(InputError, match=r"seems to reset in the step.*autoreset_mode"):
        run(env=Five, agent=RANDOM, env_option={"sign": sign})
    assert not [*tmp_path.iterdir()]
    if sign != "info":
        rows = logged_episodes(
            run(env=Five, agent=RANDOM, env_option={"sign": sign, "same_step": False})
        )
        assert {row["length"] for row in rows} == {5}


def gymnax_walk():
    from flax import struct
    from gymnax.environments import environment
    from gymnax.environments import spaces as own

    @struct.dataclass
    class Params(environment.EnvParams):
        pay: float = 1.0
        max_steps_in_episode: int = 5

    class Walk(environment.Environment):
        default_params = Params()

        def reset_env(self, key, params):
            return jax.random.uniform(key, (1, 2)), environment.EnvState(0)

        def step_env(self, key, state, action, params):
            state = environment.EnvState(state.time + 1)
            return jnp.full((1, 2), state.time * 1.0), state, params.pay, jnp.bool_(False), {}

        def action_space(self, params=None):
            return own.Discrete(2)

        def observation_space(self, params):
            return own.Box(0, 9, (1, 2))

    return Walk


def gymnax_vector(num_envs):
    from gymnax.wrappers import GymnaxToVectorGymWrapper

    return GymnaxToVectorGymWrapper(gymnax_walk()(), num_envs)


def gymnax_wrapped():
    from gymnax.wrappers import FlattenObservationWrapper

    env = FlattenObservationWrapper(gymnax_walk()())
    return env, env.default_params.replace(pay=3.0)


def trains_scores_and_exports(run, **settings):
    folder = run(**settings)
    run(**settings, total_steps=192)
    assert read_events(folder)[-2].kind == "resumed exactly"
    export.run([str(folder), "--trust"])
    results = [jaxrl.evaluate(x, episodes=2, trust=True) for x in (folder, *folder.glob("*.zip"))]
    assert results[0].returns == results[1].returns
    return logged_episodes(folder), results[0]


@pytest.mark.parametrize("form", ["subclass", "vector", "vector on jax", "wrapped"])
def test_gymnax_s_own_classes_train_score_and_export(run, form):
    settings, pay = {
        "subclass": ({"env": gymnax_walk(), "backend": "jax", "env_option": "pay=2.0"}, 2),
        "vector": ({"env": gymnax_vector}, 1),
        "vector on jax": ({"env": gymnax_vector, "backend": "jax"}, 1),
        "wrapped": ({"env": gymnax_wrapped, "backend": "jax"}, 3),
    }[form]
    rows, result = trains_scores_and_exports(run, **settings)
    assert {(row["length"], row["return"]) for row in rows} == {(5, 5 * pay)}
    assert result.lengths == [5, 5] and result.mean_return == 5 * pay
    with opened(**settings) as pool:
        pool.reset()
        assert [pool.step(np.zeros(2, np.int32)).obs.max() for _ in range(5)] == [1, 2, 3, 4, 5]


def test_minigrid_trains_scores_and_exports_on_its_image(run):
    env = "minigrid:MiniGrid-Empty-5x5-v0"
    with pytest.raises(InputError, match=r"MissionSpace \(at mission\).*--actor-keys"):
        run(env=env)
    rows, result = trains_scores_and_exports(run, env=env, actor_keys="image", max_episode_steps=20)
    assert rows and result.actions == "sampled"


class Labelled(Doors):
    def __init__(self):
        super().__init__()
        own = spaces.Tuple([spaces.Space(), spaces.Discrete(2)])
        self.observation_space = spaces.Dict(time=self.observation_space, more=own)

    def observe(self):
        obs, info = super().observe()
        return {"time": obs, "more": (object(), 1)}, info


def test_a_space_of_the_user_s_own_is_left_out_unless_it_is_named():
    assert [*find_spec(ids.resolve(Task(env=Labelled, actor_keys="time")), 1).obs] == [
        "more/1",
        "time",
    ]
    for keys in (), "more":
        with pytest.raises(InputError, match=r"Space \(at more/0\)"):
            find_spec(ids.resolve(Task(env=Labelled, actor_keys=keys)), 1)


class Reach(gymnasium.Env):
    """Its reward is written for one pair of goals, in the types that its spaces declare."""

    action_space = spaces.Discrete(2)
    DISTANCES = abs(np.subtract.outer(range(7), range(7)))

    def __init__(self, kind):
        self.kind = kind
        self.goals = {
            "pixels": spaces.Box(0, 600, (2,)),
            "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
            "cells": spaces.MultiDiscrete([4, 4], start=[3, 3]),
            "indices": spaces.Box(0, 6, (2,), np.int64),
        }[kind]
        self.observation_space = spaces.Dict(achieved_goal=self.goals, desired_goal=self.goals)

    def reset(self, *, seed=None, options=None):
        self.time, self.goal = 0, self.observation_space.sample()["desired_goal"]
        return {"achieved_goal": self.goal, "desired_goal": self.goal}, {}

    def step(self, action):
        self.time, obs = self.time + 1, self.observation_space.sample()
        reward = self.compute_reward(obs["achieved_goal"], self.goal, {})
        return obs | {"desired_goal": self.goal}, reward, False, self.time == 4, {}

    def compute_reward(self, achieved, desired, info):
        if self.kind in ("cells", "indices"):
            return -float(self.DISTANCES[achieved, desired].sum() + achieved.min())
        return -float(np.linalg.norm(achieved - desired) > 30)


def doubled(env):
    return wrappers.TransformReward(env, lambda reward: 2 * reward)


@pytest.mark.parametrize("wrapper", [None, doubled])
@pytest.mark.parametrize("kind", ["pixels", "unbounded", "cells", "indices"])
def test_hindsight_gets_each_pair_s_own_reward(run, kind, wrapper):
    task = ids.resolve(Task(env=Reach, env_option={"kind": kind}, wrapper=wrapper))
    env, is_far = Reach(kind), kind in ("pixels", "unbounded")
    achieved = np.array([[3, 4], [6, 3], [500, 5] if is_far else [5, 5]])
    desired, seen = achieved[[0, 0, 1]], lambda x: (x - 3 * (kind == "cells")).astype(np.float32)
    reward, _ = goals_of(task, find_spec(task, 1)).judge(seen(achieved), seen(desired), None)
    expected = [env.compute_reward(*pair, {}) for pair in zip(achieved, desired, strict=True)]
    assert len(set(expected)) > 1 and reward.tolist() == [x * (1 + bool(wrapper)) for x in expected]
    if not (is_far or wrapper):
        agent = replace(DQN, replay=replace(DQN.replay, hindsight="future"))
        run(env=Reach, env_option={"kind": kind}, agent=agent, total_steps=192)


class Free(gymnasium.Env):
    observation_space = spaces.Box(-1, 1)

    def __init__(self, low=-np.inf, high=np.inf):
        self.action_space = spaces.Box(low, high)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), action[0], True, False, {}


@pytest.mark.parametrize("low", [-np.inf, 0])
def test_an_agent_that_cannot_reach_unbounded_actions_is_refused(run, low):
    with pytest.raises(InputError, match=r"only -1 to 1.*--transform.action-low"):
        run(env=Free, env_option={"low": low}, agent=SAC)
    bounds = TransformConfig(action_low=(0,), action_high=(5,))
    rows = logged_episodes(run(env=Free, env_option={"low": low}, agent=SAC, transform=bounds))
    assert max(row["return"] for row in rows) > 4


def normalised(kind):
    cart = lambda: gymnasium.make("CartPole-v1")  # noqa: E731
    return {
        "rewards": lambda: wrappers.NormalizeReward(cart()),
        "vector": lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([cart] * 4)),
        "copies": lambda: SyncVectorEnv([lambda: wrappers.NormalizeObservation(cart())] * 4),
    }[kind]()


def test_running_statistics_that_shape_a_score_are_refused(run):
    tasks = [
        {"env": normalised, "env_option": {"kind": x}} for x in ("rewards", "vector", "copies")
    ]
    for task in {"wrapper": wrappers.NormalizeObservation}, *tasks:
        with pytest.raises(InputError, match=r"statistics of Normalize.*--agent.normalise"):
            run(agent=RANDOM, **task)
    rows = logged_episodes(run(agent=RANDOM, wrapper=wrappers.NormalizeReward))
    assert rows and all(row["return"] == row["length"] for row in rows)


def test_init_from_follows_the_rule_of_evaluate_and_names_its_source_s_step(run, tmp_path, capsys):
    def task(high):
        return {"env": Free, "env_option": {"low": -1, "high": high}}

    base, masked = run(**task(1), run_dir=tmp_path / "base"), run(env=Doors, run_dir=tmp_path / "m")
    for _ in "as it is stored now", "and as it was":
        with pytest.raises(InputError, match="other bounds on its actions") as refusal:
            run(**task(2), init_from=base)
        as_release_0_1(base) if read_manifest(base).interface else None
    with pytest.raises(InputError) as other:
        jaxrl.evaluate(base, env_option={"high": 2}, trust=True)
    assert str(other.value) == str(refusal.value)
    with pytest.raises(InputError, match="other action masks"):
        run(env=Doors, env_option={"source": "none"}, init_from=masked)
    unstarted = run(lambda _: True, **task(1), run_dir=tmp_path / "unstarted")
    with pytest.raises(InputError, match="is at step 0"):
        run(**task(1), init_from=unstarted)
    run(**task(1), init_from=base)
    assert f"It starts from step 128 of {base}." in capsys.readouterr().err


class Noisy(Free):
    def __init__(self, source):
        super().__init__(-1, 1)
        self.source, self.offset = source, np.random.random()
        self.rng = np.random.default_rng() if source == "unseeded" else None

    def step(self, action):
        draw = {
            "numpy": np.random.normal,
            "python": random.random,
            "own": lambda: self.np_random.random(),
            "space": lambda: self.action_space.sample()[0],
            "unseeded": lambda: self.rng.random(),
        }[self.source]
        return np.zeros(1), self.offset + draw(), True, False, {}


@pytest.mark.parametrize("source", ["numpy", "python", "own", "space", "unseeded"])
def test_a_seed_decides_what_an_environment_draws_or_the_run_says_why_not(
    run, tmp_path, capsys, source
):
    before = np.random.get_state()[1].tolist(), random.getstate()
    task = {"env": Noisy, "env_option": {"source": source}, "agent": RANDOM}
    one, again, other = (
        run(**task, seed=x, run_dir=tmp_path / str(i)) for i, x in enumerate((3, 3, 4))
    )
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before
    returns = [[row["return"] for row in logged_episodes(x)] for x in (one, again, other)]
    assert (returns[0] == returns[1]) == (source != "unseeded") and returns[0] != returns[2]
    assert len(set(returns[0])) == len(returns[0])
    assert ("cannot be repeated" in capsys.readouterr().err) == (source == "unseeded")
    if source == "numpy":
        few, many = (jaxrl.evaluate(one, episodes=3, num_envs=n, trust=True) for n in (1, 3))
        assert few.returns == many.returns


def test_a_callback_and_an_evaluation_take_nothing_from_an_environment_s_stream(run, tmp_path):
    task, drawn = {"env": Noisy, "env_option": {"source": "python"}, "agent": RANDOM}, []
    random.seed(5)
    busy = run(lambda _: drawn.append(random.random()), **task, evaluate_every=64)
    assert logged_episodes(busy) == logged_episodes(run(**task, run_dir=tmp_path / "quiet"))
    own = random.Random(5)
    assert [*drawn, random.random()] == [own.random() for _ in range(4)]


@pytest.mark.parametrize("source", ["numpy", "python", "own"])
def test_actors_that_share_a_global_generator_are_warned_of(run, capsys, source):
    run(env=Noisy, env_option={"source": source}, agent=RandomConfig(rollout_length=4), actors=2)
    assert ("which --actors share" in capsys.readouterr().err) == (source != "own")


class Clock(Free):
    def __init__(self, dtype, start):
        super().__init__(-1, 1)
        self.observation_space, self.start = spaces.Box(0, 2**62, (1,), np.dtype(dtype).type), start

    def reset(self, *, seed=None, options=None):
        return np.array([self.start + self.np_random.integers(2)]), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.parametrize(
    ("dtype", "start"), [("int64", 1_700_000_000), ("float64", 3e12), ("int64", 1000)]
)
def test_an_observation_too_large_for_its_changes_to_show_is_named(run, capsys, dtype, start):
    run(env=Clock, env_option={"dtype": dtype, "start": start}, agent=RANDOM, quiet=True)
    assert capsys.readouterr().err.count(f"holds {start:.4g}. Agents get float32") == (start > 1000)


class Outside:
    action_space = spaces.Discrete(2)

    def __init__(self, value):
        self.value = jnp.array(value)
        self.observation_space = (
            spaces.MultiDiscrete([2, 3]) if self.value.ndim else spaces.Discrete(2)
        )

    def reset(self, key):
        return (), 0 * self.value

    def step(self, state, action, key):
        return (), self.value, 0.0, True, False, {}


@pytest.mark.parametrize(
    ("value", "settings"), [(3, {}), ([1, -1], {"agent": DQN, "replay_on": "host"})]
)
def test_a_jax_observation_outside_its_discrete_space_is_refused(run, value, settings):
    task = {"env": Outside, "backend": "jax", "agent": RANDOM} | settings
    with pytest.raises(InputError, match="discrete observation outside the range"):
        run(**task, env_option={"value": value})
    run(**task, env_option={"value": [1, 2]})


class Moody(Doors):
    def observe(self):
        self.np_random = np.random.default_rng()
        return super().observe()


@pytest.mark.parametrize("settings", [{}, {"actors": 2, "lag": 1}])
def test_a_resume_whose_logged_actions_are_now_illegal_starts_fresh_episodes(run, settings):
    for steps in 128, 256:
        folder = run(env=Moody, agent=RANDOM, total_steps=steps, **settings)
    assert [event.kind for event in read_events(folder)][2:] == ["resumed afresh", "done"]


SLEEPER = """
import gymnasium, numpy, pathlib, subprocess, time
class Env(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return numpy.zeros(1), {}
    def step(self, action):
        subprocess.Popen(["sleep", "60"])
        pathlib.Path("asleep").touch()
        time.sleep(60)
"""


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)]
)
def test_workers_that_are_stuck_end_with_their_run(tmp_path, stop):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    code = "from jaxrl.cli import deadline; deadline.SECONDS = 1; from experiments import random_agent as x; import jaxrl; jaxrl.run_experiment(x.DEFAULTS)"  # noqa: E501
    flags = ["--env", "sleeper:Env", "--env-workers", "1", "--num-envs", "1"]
    path = {"PYTHONPATH": str(Path(jaxrl.__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, "-c", code, *flags], cwd=tmp_path, env=os.environ | path
    ) as process:
        while not (tmp_path / "asleep").exists():
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)

    def is_alive(child):
        with suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    for _ in range(400):
        time.sleep(0.05 * any(map(is_alive, children)))
    assert len(children) >= 3 and not any(map(is_alive, children))

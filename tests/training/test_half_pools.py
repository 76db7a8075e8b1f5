import random
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import Config, InputError, train_seeds
from jaxrl.agents.ppo import PPOConfig
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan
from jaxrl.envs import ids
from jaxrl.envs.half_pools import HalfPools
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.runs.events import read_events
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, saved_state
from jaxrl.training.actors import Actor
from tests.conftest import TINY_PPO

KEY = jax.random.key(0)


class Counting(RandomAgent):
    """Draws nothing. Its action depends on its environment, its carry and the last reward."""

    def init_carry(self, policy, env_ids, key):
        return env_ids * 10

    def act(self, policy, carry, step, key, *, explore):
        action = super().act(policy, (), step, key, explore=explore)[0]
        wave = jnp.sin(carry + step.reward)
        return action * 0 + (wave > 0 if action.ndim == 1 else wave[:, None]), carry + 1, carry


def collect(env, build, halves, compiled):
    task = ids.resolve(Task(env=env, max_episode_steps=4))
    with ExitStack() as stack:
        seeds = [[3, 5], [4, 6]] if halves else [[3, 4, 5, 6]]
        pools = [stack.enter_context(closing(make_pool(task, x))) for x in seeds]
        pool = HalfPools(*pools) if halves else pools[0]
        actor = Actor(
            build(find_spec(task, 4)), pool, Transform(), (), KEY, compile_rollout=compiled
        )
        return [jax.device_get(actor.collect(())) for _ in range(2)]


@pytest.mark.parametrize(
    ("env", "length"),
    [
        ("CartPole", 7),
        ("Pendulum", 1),
        (probe("Count"), 7),
        pytest.param("AntMaze", 7, marks=pytest.mark.thorough),
        pytest.param("Pong", 7, marks=pytest.mark.thorough),
    ],
)
def test_halves_play_what_one_pool_does_on_both_paths(env, length):
    def build(spec):
        return Counting(Plan(length), spec.action)

    whole = collect(env, build, False, True)
    assert len(np.unique(whole[0][0].action, axis=1)[0]) > 1
    for compiled in True, False:
        chex.assert_trees_all_close(collect(env, build, True, compiled), whole, atol=1e-5)


def test_the_halves_draw_different_actions():
    [(batch, _), _] = collect("Pendulum", RandomConfig(rollout_length=3).build, True, False)
    assert len(np.unique(batch.action)) == batch.action.size


@pytest.mark.parametrize("compiled", [True, False])
def test_a_half_steps_while_the_other_s_actions_are_computed(compiled, monkeypatch):
    calls = []

    def noted(name, index, function):
        def call(*arguments):
            if not compiled:
                calls.append(f"{name}{index}")
                return function(*arguments)
            handle = jax.pure_callback(
                lambda x: calls.append(f"{name}{index}") or x, arguments[0], arguments[0]
            )
            return function(handle, *arguments[1:])

        return call

    def begun(index, begin_step):
        return lambda action: noted("recv", index, noted("send", index, begin_step)(action))

    def halves(*pools):
        for index, pool in enumerate(pools):
            if compiled:
                own = pool.traced()
                parts = {name: noted(name, index, getattr(own, name)) for name in ("send", "recv")}
                pool._traced = own._replace(**parts)
            else:
                pool.begin_step = begun(index, pool.begin_step)
        return real(*pools)

    real = HalfPools
    monkeypatch.setitem(globals(), "HalfPools", halves)
    collect("CartPole", RandomConfig(rollout_length=4).build, True, compiled)
    assert calls[2:14] == ["recv0", "send0", "recv1", "send1"] * 3


@dataclass(frozen=True)
class HesitantConfig(PPOConfig):
    def build(self, spec):
        return Hesitant(super().build(spec))


class Hesitant:
    """An agent that takes a random time over each action."""

    def __init__(self, agent):
        self._agent = agent

    def __getattr__(self, name):
        return getattr(self._agent, name)

    def act(self, *arguments, explore):
        def pause(action):
            time.sleep(random.SystemRandom().choice([0, 0, 0.003]))
            return action

        action, *rest = self._agent.act(*arguments, explore=explore)
        return jax.pure_callback(pause, action, action, vmap_method="sequential"), *rest


@pytest.mark.parametrize("compiled", [True, False])
def test_runs_with_random_delays_are_identical_even_across_a_resume(run, tmp_path, compiled):
    agent = HesitantConfig(**vars(TINY_PPO))
    task = {"agent": agent, "half_pools": True, "compile_rollout": compiled, "schedule_steps": 384}
    one = run(**task, total_steps=384, run_dir=tmp_path / "one")
    for steps in 192, 384:
        other = run(**task, total_steps=steps)
    assert read_events(other)[-2].kind == "resumed exactly"
    chex.assert_trees_all_equal(saved_state(one), saved_state(other))
    assert logged_episodes(one) == logged_episodes(other) != []


def test_each_of_several_seeds_plays_its_own_episodes_on_half_pools(run, tmp_path):
    task = {
        "agent": RandomConfig(rollout_length=16),
        "half_pools": True,
        "num_envs": 4,
        "total_steps": 128,
    }
    config = Config(env="CartPole-v1", tensorboard=False, run_dir=tmp_path / "seeds", **task)
    train_seeds(config, [1, 2])
    assert logged_episodes(tmp_path / "seeds/seed2") == logged_episodes(run(**task, seed=2)) != []


def test_environments_that_do_not_halve_are_refused(run):
    with pytest.raises(InputError, match=r"4 half-pools cannot share 6 .*--no-half-pools"):
        run(half_pools=True, actors=2, num_envs=6)

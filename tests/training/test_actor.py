from contextlib import closing

import chex
import jax
import numpy as np
import pytest

from jaxrl.agents.ppo import PPOConfig
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.testing import probe
from jaxrl.training.actors import Actor

KEY = jax.random.key(0)


def collect(env, build, compile_rollout=True, rollouts=1):
    task = ids.resolve(Task(env=env, max_episode_steps=None if "highway" in env else 7))
    with closing(make_pool(task, [3, 4])) as pool:
        agent = build(find_spec(task, 2))
        policy = jax.jit(agent.init)(KEY).policy
        actor = Actor(agent, pool, Transform(), policy, KEY, compile_rollout=compile_rollout)
        assert bool(actor.acting.env) == (compile_rollout and task.backend == "envpool")
        return [jax.device_get(actor.collect(policy)) for _ in range(rollouts)]


@pytest.mark.parametrize(
    "env",
    [
        "Pong",
        "CartPole",
        "HalfCheetah",
        "Humanoid",
        "dm.cheetah.run",
        "LunarLander",
        "CarRacing",
        "PointMaze_UMaze-v3",
        "AntMaze",
        "FrozenLake-v1",
        "MiniGrid-Empty-5x5-v0",
        "highway-fast-v0",
    ],
)
def test_both_paths_give_the_same_32_bit_trajectory(env):
    compiled, stepped = (
        collect(env, RandomConfig(rollout_length=10).build, path, 2) for path in (True, False)
    )
    chex.assert_trees_all_equal(compiled, stepped, strict=True)
    assert all(x.dtype.itemsize <= 4 for x in jax.tree.leaves(compiled))
    assert compiled[0][0].steps.last.any() or compiled[1][0].steps.last.any()
    assert not jax.config.jax_enable_x64


def test_both_paths_agree_under_a_network_on_mujoco():
    build = PPOConfig(rollout_length=20).build
    chex.assert_trees_all_close(
        *(collect("HalfCheetah", build, p) for p in (True, False)), atol=1e-4
    )


def test_the_stream_keeps_final_observations_and_joins_up_across_rollouts():
    (first, report), (second, _) = collect(
        probe("Count"), RandomConfig(rollout_length=8).build, rollouts=2
    )
    steps = jax.tree.map(lambda x: x[:, 0].tolist(), first.steps)
    assert [obs[1:] for obs in steps.obs] == [[0, t] for t in range(6)] + [[1, 0], [1, 1], [1, 2]]
    assert steps.reward == [0, 1, 1, 1, 1, 1, 0, 1, 1]
    assert np.flatnonzero(steps.first).tolist() == [0, 6]
    assert np.flatnonzero(steps.last).tolist() == [5] and not any(steps.terminal)
    assert np.flatnonzero(report.reset[:, 0]).tolist() == [5]
    np.testing.assert_array_equal(report.action, first.action + 5)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[-1], b[0]), first.steps, second.steps)
    assert (first.action != second.action).any()


@pytest.mark.parametrize("compile_rollout", [True, False])
@pytest.mark.parametrize(
    ("env", "output", "legal"),
    [
        ("Pong", np.nan, 0),
        ("Acrobot-v1", 1e8, 2),
        ("HalfCheetah", np.nan, 0),
        ("HalfCheetah", 10, 1),
    ],
)
def test_outputs_that_crash_or_hang_envpool_never_reach_it(env, output, legal, compile_rollout):
    class Broken(RandomAgent):
        def act(self, *args, explore):
            action, carry, extras = super().act(*args, explore=explore)
            return action * 0.0 + output, carry, extras

    [(batch, report)] = collect(env, lambda spec: Broken(Plan(5), spec.action), compile_rollout)
    assert (report.action == legal).all()
    chex.assert_tree_all_finite(batch.steps)

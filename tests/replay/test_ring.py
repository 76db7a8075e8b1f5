import itertools
from contextlib import closing

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl import InputError, TransformConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.core import ReplayConfig, TimeStep, Trajectory
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool, stack_depths
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.replay.ring import Ring
from jaxrl.replay.sampling import Priorities, draw_uniformly
from jaxrl.testing import probe
from jaxrl.training.actor import Actor


def new_ring(example, depths, capacity, window):
    ring = Ring(example, depths, capacity, window)
    ring.allocate()
    return ring


def filled(task, length, rollouts, capacity, window, num_envs=2):
    """A ring fed by a real actor, and the whole stream that the policy saw."""
    task = ids.resolve(task)
    spec = find_spec(task, num_envs)
    with closing(make_pool(task, range(num_envs))) as pool:
        agent = RandomConfig(length).build(spec)
        actor = Actor(agent, pool, Transform.for_training(task), (), jax.random.key(0))
        played = [jax.device_get(actor.collect(())) for _ in range(rollouts)]
    ring = new_ring(played[0][0], stack_depths(task, spec), capacity, window)
    for rollout, report in played:
        ring.add(rollout, report.reset)
    parts = [played[0][0].steps] + [jax.tree.map(lambda x: x[1:], r.steps) for r, _ in played[1:]]
    return ring, jax.tree.map(lambda *x: np.concatenate(x), *parts)


def assert_every_window_is_the_stream(ring, steps):
    rows, envs = (x.ravel() for x in np.meshgrid(ring.starts, range(ring.num_envs)))
    window = rows + np.arange(ring.window + 1)[:, None]
    found = ring.gather(rows, envs, None).steps
    chex.assert_trees_all_equal(found, jax.tree.map(lambda x: x[window, envs], steps), strict=True)


def test_the_final_observation_is_kept_and_no_sample_joins_two_episodes():
    ring, _ = filled(Task(env=probe("Count")), length=10, rollouts=25, capacity=64, window=1)
    batch = ring.gather(*draw_uniformly(ring, (1, 2000), np.random.default_rng(0)))
    before, after = batch.steps.obs[0]
    np.testing.assert_array_equal(after - before, [[0, 0, 1]] * 2000)
    np.testing.assert_array_equal(batch.steps.last[0, 1], after[:, 2] == 5)
    assert set(after[:, 2]) == {1, 2, 3, 4, 5} and not batch.steps.terminal.any()
    assert len(ring.starts) * 2 == 64 and len(np.unique(before, axis=0)) in range(52, 56)


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_atari_stacks_come_back_byte_for_byte_across_lives_and_games(backend):
    task = Task(env="Breakout", backend=backend, max_episode_steps=60)
    ring, steps = filled(task, length=20, rollouts=10, capacity=160, window=2)
    assert ring.newest > 2 * ring.length
    kept = jax.tree.map(lambda x: x[ring.starts.start :], steps)
    assert kept.terminal.any() and (kept.last & ~kept.terminal).any()  # lost lives, and resets
    assert_every_window_is_the_stream(ring, steps)
    assert ring.nbytes < 7100 * ring.length * 2


@pytest.mark.parametrize("env", ["CarRacing", "MiniGrid-Empty-5x5-v0", "PointMaze_UMaze-v3"])
def test_the_transforms_stacks_are_stored_once_too(env):
    task = Task(env=env, max_episode_steps=7, transform=TransformConfig(frame_stack=3))
    ring, steps = filled(task, length=5, rollouts=6, capacity=24, window=3)
    assert_every_window_is_the_stream(ring, steps)
    stored, seen = (
        sum(x[0].size for x in jax.tree.leaves(s.obs)) for s in (ring.columns.step, steps)
    )
    assert stored < 0.35 * seen


def stream(rng, length, num_envs, depth):
    """Frames are random numbers. A lost life ends an episode, and a reset refills the stack too."""
    over, lost = rng.random((2, length, num_envs)) < 0.2
    over[0] = lost[0] = False
    over[1:] &= ~over[:-1]
    obs = np.repeat(rng.random((length, num_envs, 1), np.float32), depth, axis=2)
    for t, env in np.ndindex(length - 1, num_envs):
        if not over[t, env]:
            obs[t + 1, env, :-1] = obs[t, env, 1:]
    last = over | (lost & ~np.roll(over | lost, 1, axis=0))
    steps = TimeStep({"a": obs, "b": obs[..., -1]}, obs[..., -1], np.roll(last, 1, 0), last, lost)
    return steps, over


def piece(steps, over, start, stop):
    part = jax.tree.map(lambda x: x[start : stop + 1], steps)
    rollout = Trajectory(part, part.reward[:-1], (), None, part.reward[0])
    return rollout, over[start:stop]


@given(*(st.integers(1, most) for most in (99, 3, 4, 4, 6)))
def test_any_ring_returns_the_stream_and_prioritises_just_its_transitions(
    seed, num_envs, depth, window, length
):
    steps, over = stream(np.random.default_rng(seed), 8 * length + 1, num_envs, depth)
    ring = new_ring(piece(steps, over, 0, 1)[0], {"a": depth, "b": 1}, 6 * num_envs, window)
    priorities = Priorities(ring, ReplayConfig())
    for start in range(0, 8 * length, length):
        before = ring.starts
        ring.add(*piece(steps, over, start, start + length))
        priorities.follow(before)
        if ring.starts:
            assert_every_window_is_the_stream(ring, steps)
        drawable = set(zip(*ring.locate(np.flatnonzero(priorities.tree.weights)), strict=True))
        assert drawable == {
            (row, env) for row in ring.starts for env in range(num_envs) if not steps.last[row, env]
        }
    batch = ring.gather(*priorities.draw((2, 9), np.random.default_rng(0), 0.0))
    np.testing.assert_array_equal(batch.action, batch.steps.reward[:, :-1])


def test_a_restart_ends_the_unfinished_episodes_as_a_time_limit_would():
    def rollout(*frames):
        obs = np.array([[frames[0], frames[0]], *itertools.pairwise(frames)], "f")[:, None]
        no = np.zeros((len(frames), 1), bool)
        return Trajectory(TimeStep(obs, obs[..., 0], no, no, no), no[1:], (), None, no[0]), no[1:]

    old, ring = (new_ring(rollout(1, 2)[0], 2, 10, 1) for _ in range(2))
    old.add(*rollout(1, 2, 3))
    ring.columns, ring.newest = old.columns, old.newest
    ring.add(*rollout(7, 8))
    steps = ring.gather(*draw_uniformly(ring, (1, 50), np.random.default_rng(0))).steps
    moves = {(*a, *b, last) for a, b, last in zip(*steps.obs[0], steps.last[0, 1], strict=True)}
    assert moves == {(1, 1, 1, 2, False), (1, 2, 2, 3, True), (7, 7, 7, 8, False)}
    assert not steps.terminal.any()


@pytest.mark.parametrize("after_reset", [False, True])
def test_a_stack_that_could_not_be_rebuilt_is_refused(after_reset):
    steps, over = stream(np.random.default_rng(0), 30, 1, 3)
    steps.obs["a"][1 + np.flatnonzero(over[:, 0] == after_reset)[0], 0, 0] += 1
    rollout, reset = piece(steps, over, 0, 29)
    with pytest.raises(InputError, match="older frames"):
        new_ring(rollout, {"a": 3, "b": 1}, 40, 1).add(rollout, reset)

import itertools
from contextlib import closing
from functools import cache

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl import InputError, TransformConfig
from jaxrl.agents.uniform import RandomConfig
from jaxrl.core import TimeStep, Trajectory
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool, stack_depths
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.testing import probe
from jaxrl.training.actors import Actor
from tests.data.buffers import KINDS, Filled


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@cache
def played(task, length, rollouts):
    task = ids.resolve(task)
    spec = find_spec(task, 2)
    with closing(make_pool(task, range(2))) as pool:
        agent = RandomConfig(rollout_length=length).build(spec)
        actor = Actor(agent, pool, Transform.for_training(task), (), jax.random.key(0))
        collected = [jax.device_get(actor.collect(())) for _ in range(rollouts)]
    return collected, stack_depths(task, spec)


def filled(kind, task, length, rollouts, capacity, window):
    """A buffer fed by a real actor, and the whole stream that the policy saw."""
    collected, depths = played(task, length, rollouts)
    replay = Filled(kind, collected[0][0], depths, capacity, window)
    for rollout, info in collected:
        replay.add(rollout, info.reset)
    later = [jax.tree.map(lambda x: x[1:], rollout.steps) for rollout, _ in collected[1:]]
    return replay, jax.tree.map(lambda *x: np.concatenate(x), collected[0][0].steps, *later)


def every_window(replay):
    return [x.ravel() for x in np.meshgrid(replay.starts, range(replay.buffer.num_envs))]


def assert_every_window_is_the_stream(replay, steps):
    rows, envs = every_window(replay)
    window = rows + np.arange(replay.buffer.window + 1)[:, None]
    found = replay.gather(rows, envs).steps
    chex.assert_trees_all_equal(found, jax.tree.map(lambda x: x[window, envs], steps), strict=True)


def test_the_final_observation_is_kept_and_no_sample_joins_two_episodes(kind):
    task = Task(env=probe("Count"))
    replay, _ = filled(kind, task, length=10, rollouts=25, capacity=64, window=1)
    batch = replay.gather(*replay.sample((1, 2000)))
    before, after = batch.steps.obs[0]
    np.testing.assert_array_equal(after - before, [[0, 0, 1]] * 2000)
    np.testing.assert_array_equal(batch.steps.last[0, 1], after[:, 2] == 5)
    assert set(after[:, 2]) == {1, 2, 3, 4, 5} and not batch.steps.terminal.any()
    assert len(replay.starts) * 2 == 64 and len(np.unique(before, axis=0)) in range(52, 56)


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_atari_stacks_come_back_byte_for_byte_across_lives_and_games(kind, backend):
    task = Task(env="Breakout", backend=backend, max_episode_steps=60)
    replay, steps = filled(kind, task, length=20, rollouts=10, capacity=160, window=2)
    assert replay.newest > 2 * replay.buffer.length
    kept = jax.tree.map(lambda x: x[replay.starts.start :], steps)
    assert kept.terminal.any() and (kept.last & ~kept.terminal).any()  # lost lives, and resets
    assert_every_window_is_the_stream(replay, steps)
    assert replay.buffer.nbytes < 7100 * replay.buffer.length * 2


@pytest.mark.parametrize(
    "env", ["CarRacing", "MiniGrid-Empty-5x5-v0", "PointMaze_UMaze-v3", "gymnax/Breakout-MinAtar"]
)
def test_the_transforms_stacks_are_stored_once_too(kind, env):
    task = Task(env=env, max_episode_steps=7, transform=TransformConfig(frame_stack=3))
    replay, steps = filled(kind, task, length=5, rollouts=6, capacity=24, window=3)
    assert_every_window_is_the_stream(replay, steps)
    stored, seen = (
        sum(x[0].size for x in jax.tree.leaves(s.obs)) for s in (replay.state.columns.step, steps)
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


def follow_a_stream(kinds, seed, num_envs, depth, window, length):
    """Gives the buffers after each rollout, once they are seen to hold the stream."""
    steps, over = stream(np.random.default_rng(seed), 8 * length + 1, num_envs, depth)
    shape = piece(steps, over, 0, 1)[0], {"a": depth, "b": 1}, 6 * num_envs, window
    replays = [Filled(kind, *shape, prioritised=True) for kind in kinds]
    for start in range(0, 8 * length, length):
        for replay in replays:
            replay.add(*piece(steps, over, start, start + length))
            np.testing.assert_array_equal(replay.priorities > 0, ~steps.last[list(replay.starts)])
        if replays[0].starts:
            assert_every_window_is_the_stream(replays[0], steps)
            yield replays


SHAPES = [st.integers(1, most) for most in (99, 3, 4, 4, 6)]


@given(*SHAPES)
def test_any_buffer_returns_the_stream_and_prioritises_just_its_transitions(
    seed, num_envs, depth, window, length
):
    *_, [replay] = follow_a_stream(["host"], seed, num_envs, depth, window, length)
    batch = replay.gather(*replay.sample((2, 9)))
    np.testing.assert_array_equal(batch.action, batch.steps.reward[:, :-1])


@settings(max_examples=8)
@given(*SHAPES)
def test_host_and_device_give_the_same_windows_for_the_same_indices(
    seed, num_envs, depth, window, length
):
    for host, device in follow_a_stream(KINDS, seed, num_envs, depth, window, length):
        rows, envs = (np.resize(x, 40) for x in every_window(host))  # one shape, one compilation
        chex.assert_trees_all_equal(host.gather(rows, envs), device.gather(rows, envs), strict=True)
    # The device numbers its rows from the oldest's lap, so that they fit in 32 bits.
    sample = device.sample((2, 9))
    rows = sample.rows + host.cursor.first - device.cursor.first
    assert set(rows.ravel()) <= set(host.starts)
    chex.assert_trees_all_equal(host.gather(rows, *sample[1:]), device.gather(*sample))


def test_a_restart_ends_the_unfinished_episodes_as_a_time_limit_would(kind):
    def rollout(*frames):
        obs = np.array([[frames[0], frames[0]], *itertools.pairwise(frames)], "f")[:, None]
        no = np.zeros((len(frames), 1), bool)
        return Trajectory(TimeStep(obs, obs[..., 0], no, no, no), no[1:], (), None, no[0]), no[1:]

    replay = Filled(kind, rollout(1, 2)[0], 2, 10, 1)
    replay.add(*rollout(1, 2, 3))
    replay.continues = False
    replay.add(*rollout(7, 8))
    steps = replay.gather(*replay.sample((1, 50))).steps
    moves = {(*a, *b, last) for a, b, last in zip(*steps.obs[0], steps.last[0, 1], strict=True)}
    assert moves == {(1, 1, 1, 2, False), (1, 2, 2, 3, True), (7, 7, 7, 8, False)}
    assert not steps.terminal.any()


def test_row_numbers_pass_32_bits(kind):
    steps, over = stream(np.random.default_rng(0), 31, 2, 1)
    replay = Filled(kind, piece(steps, over, 0, 1)[0], {"a": 1, "b": 1}, 20, 1)
    replay.newest = 3 * 10**9
    for start in 0, 10, 20:
        replay.add(*piece(steps, over, start, start + 10))
    found = replay.gather(*replay.sample((1, 500))).steps.reward[0, 0]
    assert set(found) == set(steps.reward[20:30][~steps.last[20:30]])


@pytest.mark.parametrize("after_reset", [False, True])
def test_a_stack_that_could_not_be_rebuilt_is_refused(kind, after_reset):
    steps, over = stream(np.random.default_rng(0), 30, 1, 3)
    steps.obs["a"][1 + np.flatnonzero(over[:, 0] == after_reset)[0], 0, 0] += 1
    rollout, reset = piece(steps, over, 0, 29)
    with pytest.raises(InputError, match="older frames"):
        Filled(kind, rollout, {"a": 3, "b": 1}, 40, 1).add(rollout, reset)

from contextlib import closing

import jax
import numpy as np
import pytest

from jaxrl.agents.uniform import RandomConfig
from jaxrl.core import Box, Discrete
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.envs.task import AtariProtocol, Task
from jaxrl.envs.transforms import Transform
from jaxrl.training.actors import Actor
from jaxrl.training.metrics import EpisodeTally

pytestmark = pytest.mark.parametrize("backend", ["envpool", "gymnasium"])


def play(backend, env, steps, num_envs=1, limit=None, **protocol):
    atari = AtariProtocol(**protocol)
    task = ids.resolve(Task(env=env, backend=backend, max_episode_steps=limit, atari=atari))
    with closing(make_pool(task, range(num_envs))) as pool:
        spec = find_spec(task, num_envs)
        agent = RandomConfig(rollout_length=steps).build(spec)
        actor = Actor(agent, pool, Transform.for_training(task), (), jax.random.key(0))
        batch, report = actor.collect(())
    return spec, jax.device_get(batch.steps), report


def test_training_sees_lives_and_signs_while_the_log_holds_whole_raw_games(backend):
    spec, steps, report = play(backend, "SpaceInvaders", 1200)
    assert (spec.obs, spec.action) == (Box((4, 84, 84), "uint8"), Discrete(6))
    assert steps.obs.dtype == np.uint8
    _, _, score, length = game = [x[0] for x in EpisodeTally(1).add(report, 0)[:4]]
    rows = slice(1, length + 1)
    assert steps.terminal[rows].sum() == 3  # lives
    assert set(steps.reward.ravel()) == {0, 1}
    assert score >= 5 * steps.reward[rows].sum() > 0  # an invader is worth 5 or more
    np.testing.assert_array_equal(steps.first[1:], steps.last[:-1])

    # The same game with the training rules off: one episode, whose rewards are the score.
    _, raw, same = play(backend, "SpaceInvaders", 1200, life_loss=False, clip_rewards=False)
    assert [x[0] for x in EpisodeTally(1).add(same, 0)[:4]] == game
    assert raw.last[rows].sum() == 1 and raw.reward[rows].sum() == score


def test_a_time_limit_cuts_the_game_and_is_no_ending(backend):
    _, steps, report = play(backend, "Pong", 65, limit=20)
    games = EpisodeTally(1).add(report, 0)
    assert games.step.tolist() == [20, 41, 62] and games.length.tolist() == [20] * 3
    assert not steps.terminal.any()


def test_the_stack_slides_by_one_frame_and_is_refilled_at_a_reset(backend):
    _, steps, _ = play(backend, "Pong", 40, limit=30, frame_stack=3)
    obs = steps.obs[:, 0]
    np.testing.assert_array_equal(obs[1:31, :2], obs[:30, 1:])
    assert (obs[31] == obs[31, :1]).all() and (obs[30] != obs[30, :1]).any()


@pytest.mark.parametrize(("noop_max", "varied"), [(0, False), (30, True)])
def test_noop_starts_and_ram(backend, noop_max, varied):
    spec, steps, _ = play(backend, "Pong-ram-v0", 1, num_envs=4, noop_max=noop_max)
    assert spec.obs == Box((128,), "uint8")
    assert (len(np.unique(steps.obs[0], axis=0)) > 1) == varied


def test_the_other_switches_reach_the_emulator(backend):
    def memory(**protocol):
        return play(backend, "Pong", 60, noop_max=0, ram=True, **protocol)[1].obs

    plain = memory()
    np.testing.assert_array_equal(plain, memory())
    assert (plain != memory(sticky_actions=0.5)).any()
    assert (plain != memory(frame_skip=2)).any()
    assert play(backend, "Pong", 1, full_action_space=True)[0].action == Discrete(18)

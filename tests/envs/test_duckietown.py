import importlib.util
from contextlib import closing

import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task

INSTALLED = importlib.util.find_spec("gym_duckietown") is not None
needs_extra = pytest.mark.skipif(not INSTALLED, reason="needs the duckietown extra")


def open_pool(seeds, env="Duckietown-loop_empty", **settings):
    task = Task(env=env, **{"env_option": ("frame_skip=5",)} | settings)
    return closing(make_pool(ids.resolve(task), seeds))


def drive(pool, wheels, steps):
    outcomes = [pool.reset()]
    while len(outcomes) <= steps and not (outcomes[-1].terminated | outcomes[-1].truncated)[0]:
        outcomes.append(pool.step(np.float32([wheels] * pool.num_envs)))
    return outcomes


@pytest.mark.parametrize(
    "typed", ["Duckietown-loop_empty", "duckietown-loop_empty-v0", "Duckietown"]
)
def test_ids(typed):
    task = ids.resolve(Task(env=typed))
    assert (task.env, task.backend) == ("Duckietown-loop_empty", "gymnasium")


@pytest.mark.skipif(INSTALLED, reason="needs the duckietown extra to be absent")
def test_the_missing_extra_is_named():
    with pytest.raises(InputError, match=r"\.\[duckietown\]"):
        open_pool([0])


@needs_extra
def test_progress_is_signed_metres_along_the_lane_and_circles_earn_none():
    with open_pool([1]) as pool:
        simulator = pool._envs[0].unwrapped._simulator
        forward = drive(pool, (0.5, 0.5), 200)
        assert forward[-1].terminated[0] and not forward[-1].truncated[0]
        assert sum(o.score[0] for o in forward) > 0.1
        assert max(o.score[0] for o in forward) <= simulator.speed * 5 / 30 * 1.01
    with open_pool([1]) as pool:
        assert sum(o.score[0] for o in drive(pool, (-0.5, -0.5), 4)) < -0.03
    with open_pool([1], max_episode_steps=60) as pool:
        circles = drive(pool, (-0.3, 0.5), 200)
        assert len(circles) == 61 and circles[-1].truncated[0] and not circles[-1].terminated[0]
        scores = np.array([o.score[0] for o in circles])
        assert abs(scores.sum()) < 0.2 * abs(scores).sum()


@needs_extra
def test_an_episode_depends_on_its_seed_alone():
    with open_pool([3, 4]) as both:
        together = drive(both, (0.2, 0.3), 3)
    with open_pool([4]) as one:
        alone = drive(one, (0.2, 0.3), 3)
    assert (
        together[0].obs.shape == (2, 120, 160, 3)
        and (together[0].obs[0] != together[0].obs[1]).any()
    )
    for a, b in zip(together, alone, strict=True):
        np.testing.assert_array_equal(a.obs[1], b.obs[0])


@needs_extra
def test_an_unknown_map_is_refused():
    with pytest.raises(InputError, match="Did you mean loop_empty"):
        open_pool([0], env="Duckietown-loop_emtpy")

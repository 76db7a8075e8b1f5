from contextlib import closing

import numpy as np
import pytest

from jaxrl import InputError, evaluate
from jaxrl.agents.uniform import RandomConfig
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.envs.pool import NO_GOAL, read_success
from jaxrl.envs.task import Task
from jaxrl.testing.trial import logged_metrics


def maze(seeds, **settings):
    return closing(make_pool(ids.resolve(Task(env="antmaze", **settings)), seeds))


def test_each_training_episode_has_its_own_goal_and_pays_minus_the_distance():
    with maze(range(100), max_episode_steps=2) as pool:
        outcomes = [pool.reset(), *(pool.step(np.zeros((100, 8))) for _ in range(4))]
    goals = np.array([outcome.obs["desired_goal"] for outcome in outcomes])
    assert (goals[:3] == goals[0]).all() and (goals[3:] == goals[3]).all()
    assert len(np.unique(goals[[0, 3]])) == 400
    assert -4 <= goals.min() < -3.5 and 19.5 < goals.max() <= 20
    distance = np.linalg.norm(goals[2] - outcomes[2].obs["achieved_goal"], axis=1)
    np.testing.assert_allclose(outcomes[2].score, -distance, rtol=1e-5)
    assert (outcomes[2].success == (distance <= 5)).all() and outcomes[2].success.any()
    assert outcomes[2].truncated.all() and not outcomes[3].reward.any()


def test_walls_hold_the_ant_and_only_time_ends_an_episode():
    rng = np.random.default_rng(0)
    with maze(range(6)) as pool:
        pool.reset()
        outcomes = [pool.step(rng.choice([-1.0, 1.0], (6, 8))) for _ in range(500)]
    places = np.array([outcome.obs["achieved_goal"] for outcome in outcomes])
    assert places.min() > -4 and 3 < np.abs(places[..., 1]).max() < 4
    assert [t for t, x in enumerate(outcomes) if (x.terminated | x.truncated).any()] == [499]


@pytest.mark.parametrize(("option", "score", "success"), [((), -16, 0), (("goal=[3,0]",), -3, 1)])
def test_evaluation_takes_the_far_goal_unless_the_run_has_one(run, option, score, success):
    run_dir = run(
        env="AntMaze", env_option=option, agent=RandomConfig(rollout_length=8), max_episode_steps=3
    )
    result = evaluate(run_dir, episodes=3, video=True)
    assert result.mean_return == pytest.approx(3 * score, abs=1)
    assert result.success_rate == success
    assert (logged_metrics(run_dir)[-1]["success_rate"] == 1) == bool(option)


@pytest.mark.parametrize("option", ["goal=3", "goal=[1,NaN]", "goal=[1,2,3]", "gravity=3"])
def test_other_options_are_refused(option):
    with pytest.raises(InputError, match="AntMaze has one option"):
        maze([0], env_option=(option,))


@pytest.mark.parametrize(
    ("info", "expected"),
    [({"is_success": True}, 1), ({"success": 0.0}, 0), ({"success": "no"}, NO_GOAL), ({}, NO_GOAL)],
)
def test_success_is_read_from_the_info(info, expected):
    assert read_success(info, ()) == expected

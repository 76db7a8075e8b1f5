import re

import pytest

from jaxrl import InputError
from jaxrl.envs import ids
from jaxrl.envs.envpool.registry import families
from jaxrl.envs.task import Task


@pytest.mark.parametrize(
    ("typed", "env", "folder"),
    [
        *[
            (typed, "Pong-v5", "Pong")
            for typed in ("Pong", "pong", " Pong ", "Pong-v5", "ALE/Pong-v5", "PongNoFrameskip-v4")
        ],
        ("space_invaders", "SpaceInvaders-v5", "SpaceInvaders"),
        ("SpaceInvaders-ram-v0", "SpaceInvaders-v5", "SpaceInvaders-ram"),
        ("Pong-ramDeterministic-v4", "Pong-v5", "Pong-ram"),
        ("CartPole-v0", "CartPole-v0", "CartPole-v0"),
        ("cartpole", "CartPole-v1", "CartPole-v1"),
        ("HalfCheetah", "HalfCheetah-v5", "HalfCheetah-v5"),
        ("halfcheetah-v4", "HalfCheetah-v4", "HalfCheetah-v4"),
        ("dm.cheetah.run", "CheetahRun-v1", "CheetahRun-v1"),
        ("dm-cheetah-run", "CheetahRun-v1", "CheetahRun-v1"),
        ("dm.ball_in_cup.catch", "BallInCupCatch-v1", "BallInCupCatch-v1"),
        ("../a.b:My/Env-v0", "../a.b:My/Env-v0", "_a_b_My_Env-v0"),
    ],
)
def test_spellings(typed, env, folder):
    task = ids.resolve(Task(env=typed))
    assert (task.env, ids.folder_name(task)) == (env, folder)
    assert task.backend == ("gymnasium" if ":" in typed else "envpool")
    assert ids.resolve(task) == task


def test_every_envpool_id_names_itself():
    assert [ids.resolve(Task(env=env)).env for env in families()] == list(families())


def test_a_wrapper_selects_gymnasium_and_says_so():
    task = ids.resolve(Task(env="HalfCheetah", wrapper="mine:wrap"))
    assert ids.describe(task).startswith("HalfCheetah-v5 on Gymnasium; wrapped by mine:wrap")


def test_the_last_value_of_an_option_counts_even_if_it_was_the_first_too():
    task = ids.resolve(Task(env="mine:Env", env_option=("size=1", "size=2", "size=1")))
    assert task.options == {"size": 1}


def test_gymnasium_takes_parameters_for_a_task_that_envpool_has_too():
    task = ids.resolve(Task(env="Pong", backend="gymnasium", env_param="difficulty=1"))
    assert (task.env, task.backend, task.parameters) == ("Pong-v5", "gymnasium", {"difficulty": 1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Pongg"}, "Did you mean Pong"),
        ({"env": "ALE/Brekout-v5"}, "Breakout"),
        ({"env": "CartPole-v9"}, "CartPole-v1"),
        ({"env": "dm.cheetah.fly"}, "CheetahRun"),
        ({"env": ""}, "Name an environment"),
        ({"env": "CheetahRun-v1", "wrapper": "a:b"}, "only in EnvPool"),
        ({"env": "Pong", "wrapper": "a:b", "backend": "envpool"}, "cannot wrap"),
        ({"env": "Pong", "wrapper": "a.b"}, "module:function"),
        ({"env": "Pong", "env_option": ("mode",)}, "KEY=VALUE"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ids.resolve(Task(**settings))

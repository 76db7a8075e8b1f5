import builtins
from contextlib import closing

import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.envs import ids
from jaxrl.envs.envpool import registry
from jaxrl.envs.envpool.frame_rates import envpool_frame_rate
from jaxrl.envs.make import make_pool
from jaxrl.envs.seeds import Stream, derive_seed
from jaxrl.envs.task import Task


def pool_for(env, *options, seeds=(0,)):
    return closing(make_pool(ids.resolve(Task(env=env, env_option=options)), seeds))


@pytest.mark.parametrize(
    ("env", "option", "message"),
    [
        ("HalfCheetah", "gravity=3", "has no option 'gravity'"),
        ("HalfCheetah", "ctrl_cost_wieght=3", "Did you mean ctrl_cost_weight"),
        ("HalfCheetah", "frame_skip=fast", "takes a value like 5"),
        ("HalfCheetah", "ctrl_cost_weight=NaN", "takes a value like 0.1"),
        ("HalfCheetah", "xml_file=absent.xml", "does not run with --env-option xml_file"),
        ("CartPole", "batch_size=1", "Use --num-envs"),
        ("Pong", "noop_max=0", "Use --atari.noop-max"),
        ("Pong", "img_height=0", "does not run with --env-option img_height=0"),
    ],
)
def test_bad_options_never_reach_this_process_s_envpool(env, option, message):
    with pytest.raises(InputError, match=message):
        pool_for(env, option)


def test_an_option_reaches_the_simulator():
    with pool_for("Hopper", "healthy_reward=100") as pool:
        pool.reset()
        assert pool.step(np.zeros((1, 3))).score[0] == pytest.approx(100, abs=1)


def test_missing_gl_libraries_are_named_with_their_packages(monkeypatch):
    real_import = builtins.__import__

    def without_gl(name, *args):
        if name == "envpool":
            raise ImportError("libEGL.so.1: cannot open shared object file")
        return real_import(name, *args)

    monkeypatch.setattr(builtins, "__import__", without_gl)
    with pytest.raises(InputError, match="apt-get install libegl1"):
        registry.import_envpool.__wrapped__()


@pytest.mark.parametrize(
    ("env", "rate"),
    [
        ("Pong", 15),
        ("CartPole", 50),
        ("Acrobot-v1", 15),
        ("LunarLander", 50),
        ("HalfCheetah", 20),
        ("Hopper", 125),
        ("Walker2d", 125),
        ("Humanoid", 1 / 0.015),
        ("dm.cheetah.run", 100),
        ("dm.walker.walk", 40),
        ("dm.ball_in_cup.catch", 50),
    ],
)
def test_real_time_frame_rates(env, rate):
    with pool_for(env) as pool:
        assert pool.frame_rate() == pytest.approx(rate)


def test_every_mujoco_model_is_found_for_its_frame_rate():
    for env, family in registry.families().items():
        if family in ("mujoco.gym", "mujoco.dmc"):
            config = registry.import_envpool().make_spec(env).config._asdict()
            assert 10 <= envpool_frame_rate(env, config) <= 500, env


def test_no_stream_is_shared_between_seeds_resumes_or_evaluation():
    seeds = [
        derive_seed(seed, *stream, env)
        for seed in range(5)
        for stream in [
            (Stream.TRAINING_ENVS, 0),
            (Stream.TRAINING_ENVS, 1),
            (Stream.EVALUATION_ENVS,),
        ]
        for env in range(8)
    ]
    with pool_for("CartPole", seeds=seeds) as pool:
        assert len(np.unique(pool.reset().obs, axis=0)) == len(seeds)

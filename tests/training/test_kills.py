"""Real processes, killed with SIGKILL, end as if they had never stopped."""

import multiprocessing
import os
import random
import signal
import threading
import time
from dataclasses import replace
from functools import partial

import chex
import pytest

from experiments import cma_es_control, dqn_control, ppo_atari, ppo_control, sac_control
from jaxrl import train
from jaxrl.runs.checkpoints import Checkpoints
from jaxrl.runs.events import read_events
from jaxrl.testing.trial import logged_episodes, saved_state

ROLLOUTS = 36


def small(experiment, agent, **settings):
    defaults = experiment.DEFAULTS
    config = replace(defaults, agent=replace(defaults.agent, **agent), **settings)
    steps = config.num_envs * config.agent.rollout_length
    return replace(config, total_steps=ROLLOUTS * steps, checkpoint_every=2 * steps)


def ring(experiment, **settings):
    """It wraps after a few rollouts."""
    return replace(experiment.DEFAULTS.agent.replay, capacity=300, warm_up_steps=100, **settings)


LSTM = replace(ppo_control.DEFAULTS.agent.network, memory="lstm")
CONFIGS = {
    "ppo-pong": small(ppo_atari, {"rollout_length": 32, "epochs": 1}, num_envs=2, lag=1),
    "ppo-cheetah": small(ppo_control, {"rollout_length": 70}, env="HalfCheetah", num_envs=4),
    "ppo-lstm": small(ppo_control, {"network": LSTM, "num_minibatches": 4}, actors=2, lag=1),
    "dqn-prioritised": small(
        dqn_control, {"rollout_length": 15, "replay": ring(dqn_control, prioritised=True)}, lag=1
    ),
    "sac": small(
        sac_control,
        {"rollout_length": 30, "replay": ring(sac_control, steps_per_update=4)},
        env="Pendulum",
        num_envs=2,
    ),
    "cma-es": small(cma_es_control, {"rollout_length": 100}, env="CartPole"),
    "ppo-workers": small(
        ppo_control, {"rollout_length": 20}, env="Taxi", backend="gymnasium", env_workers=2
    ),
    "ppo-jax": small(ppo_control, {"rollout_length": 70}, env="gymnax/CartPole-v1", num_envs=4),
    "dqn-prioritised-jax": small(
        dqn_control,
        {"rollout_length": 15, "replay": ring(dqn_control, prioritised=True)},
        env="gymnax/Breakout-MinAtar",
    ),
}


def die(run_dir, mid_save, delay):
    while mid_save and not (run_dir / "checkpoints/partial/policy").exists():
        time.sleep(0.001)
    time.sleep(0 if mid_save else delay)
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(config, rollout, mid_save, fraction):
    """The kill comes from another thread, within the time of a rollout or in the next save."""
    steps, calls = config.total_steps // ROLLOUTS, []

    def callback(progress):
        calls.append(time.monotonic())
        if progress.step == rollout * steps:
            delay = fraction * (calls[-1] - calls[max(len(calls) - 2, 0)])
            threading.Thread(target=partial(die, progress.run_dir, mid_save, delay)).start()
        if progress.step >= (rollout + 2) * steps:
            time.sleep(60)

    train(config, callback)


@pytest.mark.parametrize(
    ("name", "kills"),
    [
        ("dqn-prioritised", 2),
        *(pytest.param(name, 10, marks=pytest.mark.thorough) for name in CONFIGS),
    ],
)
def test_a_killed_run_ends_bit_for_bit_like_the_unbroken_one(tmp_path, name, kills):
    context = multiprocessing.get_context("forkserver")  # which imports once for all processes
    context.set_forkserver_preload(["jaxrl.training.train", "envpool", "orbax.checkpoint"])

    def call(function, *arguments):
        process = context.Process(target=function, args=arguments)
        process.start()
        process.join()
        return process.exitcode

    unbroken, run_dir, rng = tmp_path / "unbroken", tmp_path / "killed", random.Random(name)
    assert call(train, replace(CONFIGS[name], run_dir=unbroken)) == 0
    config, torn_saves = replace(CONFIGS[name], run_dir=run_dir), 0
    for kill, third in enumerate(sorted(rng.sample(range(1, ROLLOUTS // 3 - 1), kills))):
        moment = 3 * third + rng.randrange(2), kill % 3 == 1, rng.random()
        assert call(train_until_killed, config, *moment) == -signal.SIGKILL
        assert Checkpoints(run_dir).choose("latest") > 0
        torn_saves += (run_dir / "checkpoints/partial/policy").exists()
    assert call(train, config) == 0 and torn_saves

    kinds = [event.kind for event in read_events(run_dir)]
    assert kinds == ["started", *["resumed exactly"] * kills, "done"]
    chex.assert_trees_all_equal(saved_state(run_dir), saved_state(unbroken))
    assert logged_episodes(run_dir) == logged_episodes(unbroken) != []

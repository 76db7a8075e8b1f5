"""Callbacks within a fused call see and do what they would between calls."""

import random
import time
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import InputError, train
from jaxrl.testing.trial import logged_episodes, saved_state
from jaxrl.training import attended
from tests.conftest import TINY_PPO
from tests.training.test_fused import TINY_DQN, config_of, timeless_metrics

SHORT_DQN = replace(TINY_DQN, rollout_length=2)
PYTHON = {"env": "CartPole-v1", "backend": "gymnasium"}


@pytest.fixture
def calls(monkeypatch):
    """The steps at which calls begin. No callback is too slow for one."""
    steps, run = [], attended.Attended.run
    monkeypatch.setattr(attended.Attended, "run", lambda *x: steps.append(x[2]) or run(*x))
    monkeypatch.setattr(attended, "CALLBACK_SECONDS", 60)
    monkeypatch.setattr(attended, "CALL_SECONDS", 600)
    return steps


def seen_by_a_callback(config):
    seen = []
    train(config, lambda x: seen.append((x.step, x.episodes, x.mean_return, x.metrics)))
    return seen


def assert_same_runs(one, other):
    chex.assert_trees_all_equal(saved_state(one), saved_state(other))
    episodes = [[row | {"seconds": 0} for row in logged_episodes(x)] for x in (one, other)]
    assert episodes[0] and episodes[0] == episodes[1]


@pytest.mark.parametrize(
    ("agent", "task"),
    [(TINY_PPO, {}), (SHORT_DQN, {}), (SHORT_DQN, PYTHON)],
    ids=["ppo", "dqn", "dqn-python"],
)
def test_one_call_shows_callbacks_what_a_call_for_each_iteration_does(tmp_path, calls, agent, task):
    within = seen_by_a_callback(config_of(agent, tmp_path / "one", **task))
    assert calls == [0] and len(within) == 1 + 1280 // (4 * agent.rollout_length)
    between = seen_by_a_callback(config_of(agent, tmp_path / "each", iterations_per_call=1, **task))
    assert within == between
    assert_same_runs(tmp_path / "one", tmp_path / "each")
    if not task:
        assert timeless_metrics(tmp_path / "one") == timeless_metrics(tmp_path / "each")


@pytest.mark.parametrize("task", [{}, PYTHON], ids=["jax", "python"])
def test_stops_errors_and_slow_callbacks_leave_the_run_as_it_was(tmp_path, monkeypatch, task):
    config, steps = config_of(SHORT_DQN, tmp_path / "run", **task), []

    def callback(progress):
        steps.append(progress.step)
        random.random(), np.random.random()
        if progress.step % 56 == 0:
            assert jax.jit(lambda x: (x @ x).sum())(np.ones((200, 200))) == 200**3
        if progress.step % 72 == 0:
            time.sleep(0.002)  # about as long as the call waits
        if progress.step == 808 and steps.count(808) == 1:
            raise KeyError("mine")
        return progress.step == 328 and steps.count(328) == 1

    assert train(config, callback).steps == 328
    with pytest.raises(KeyError, match="mine"):
        train(config, callback)
    train(config, callback)
    assert steps == sorted([*range(0, 1281, 8), 328, 808])
    train(replace(config, run_dir=tmp_path / "plain"))
    assert_same_runs(tmp_path / "run", tmp_path / "plain")


def test_a_policy_taken_within_a_call_is_that_of_its_step(tmp_path, calls):
    kept = {}

    def callback(progress):
        kept[progress.step] = progress.policy if progress.step == 320 else progress
        if progress.step == 704:
            with pytest.raises(InputError, match="has moved on"):
                _ = kept[640].policy

    train(config_of(TINY_PPO, tmp_path / "run"), callback)
    assert calls == [0, 320, 704]
    train(config_of(TINY_PPO, tmp_path / "short", total_steps=320))
    chex.assert_trees_all_equal(kept[320].params, jaxrl.load(tmp_path / "short").params)


def test_a_budget_of_episodes_ends_one_call_at_the_same_iteration(tmp_path, calls):
    config = config_of(SHORT_DQN, tmp_path / "one", total_episodes=20)
    result = train(config)
    assert calls == [0]
    steps = [row["step"] for row in logged_episodes(tmp_path / "one")]
    assert result.steps - 8 < steps[19] <= result.steps

from dataclasses import dataclass

import chex
import jax.numpy as jnp
import pytest

from jaxrl import InputError
from jaxrl.agents.a2c import IMPALAConfig
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.ppo import PPOConfig
from jaxrl.agents.trpo import TRPOConfig
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan, ReplayConfig, State
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_episodes, logged_metrics, saved_state

WRAPPERS = """
import random, threading, time
import gymnasium

class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(random.SystemRandom().choice([0, 0, 0.003]))
        return self.env.step(action)

class Failing(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 12 and threading.current_thread().name.startswith("actor-1"):
            raise OSError("the simulator broke")
        return self.env.step(action)

class FailingBesideStuck(Failing):
    def step(self, action):
        if self.steps == 12 and threading.current_thread().name == "actor-0":
            threading.Event().wait()
        return super().step(action)

class FailingToClose(gymnasium.Wrapper):
    def close(self):
        if threading.current_thread().name == "actor-1":
            raise OSError("the simulator broke")
"""


@dataclass(frozen=True)
class ClockConfig:
    """The policy is the number of updates so far, and reports how old its rollouts are."""

    def build(self, spec):
        return Clock(Plan(3), spec.action)


class Clock(RandomAgent):
    def init(self, key):
        return State(jnp.zeros(()), ())

    def init_carry(self, policy, env_ids, key):
        return env_ids

    def act(self, policy, carry, step, key, *, explore):
        return jnp.zeros(len(carry), jnp.int32), carry, policy + 0 * carry

    def learn(self, state, batch, progress, key):
        age = state.policy - batch.extras
        in_order = (batch.carry == jnp.arange(len(batch.carry))).all()
        metrics = {"oldest": age.max(), "newest": age.min(), "in_order": in_order}
        return State(state.policy + 1, ()), metrics, None


@pytest.mark.parametrize(("actors", "lag"), [(2, 0), (1, 1), (4, 3)])
def test_each_rollout_is_exactly_lag_updates_old(run, actors, lag):
    rows = logged_metrics(
        run(agent=ClockConfig(), actors=actors, lag=lag, total_steps=72, log_every=1)
    )
    ages = [min(update, lag) for update in range(6)]
    assert [row["oldest"] for row in rows] == [row["newest"] for row in rows] == ages
    assert all(row["in_order"] for row in rows)


@pytest.mark.parametrize(
    "agent",
    [
        IMPALAConfig(rollout_length=8),
        PPOConfig(rollout_length=8),
        DQNConfig(
            rollout_length=8,
            replay=ReplayConfig(
                capacity=1000, batch_size=8, warm_up_steps=64, steps_per_update=8, prioritised=True
            ),
        ),
    ],
    ids=["impala", "ppo", "dqn"],
)
def test_random_delays_do_not_change_the_result(run, tmp_path, user_module, agent):
    task = {"wrapper": f"{user_module(WRAPPERS)}:Slow", "actors": 2, "lag": 1, "total_steps": 640}
    one, other = (run(**task, agent=agent, run_dir=tmp_path / name) for name in "ab")
    chex.assert_trees_all_equal(saved_state(one), saved_state(other))
    assert logged_episodes(one) == logged_episodes(other) != []


def test_actors_share_no_random_stream(run):
    run_dir = run(
        env=probe("Uneven"), agent=RandomConfig(rollout_length=61), actors=2, total_steps=1000
    )
    scores = [[x["return"] for x in logged_episodes(run_dir) if x["env"] == e] for e in range(4)]
    assert len(set(map(tuple, scores))) == 4


@pytest.mark.parametrize("wrapper", ["Failing", "FailingBesideStuck", "FailingToClose"])
def test_an_actor_that_fails_stops_the_run_with_its_error(run, user_module, monkeypatch, wrapper):
    monkeypatch.setattr("jaxrl.training.actors.PATIENCE_SECONDS", 0.5)
    with pytest.raises(OSError, match="the simulator broke"):
        run(
            wrapper=f"{user_module(WRAPPERS)}:{wrapper}",
            agent=RandomConfig(rollout_length=5),
            actors=2,
            lag=2,
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actors": 3}, "cannot share 4 environments"),
        ({"lag": -1}, "lag must be between 0 and 64"),
        ({"lag": 1, "agent": TRPOConfig()}, "--lag 0"),
    ],
)
def test_actors_that_cannot_work_are_refused(run, settings, message):
    with pytest.raises(InputError, match=message):
        run(**settings)

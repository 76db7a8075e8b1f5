from dataclasses import dataclass, replace
from functools import partial

import chex
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import InputError
from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.uniform import RandomAgent
from jaxrl.core import Plan, ReplayConfig, State
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.testing import probe
from jaxrl.testing.trial import extra, logged_metrics, saved_state
from jaxrl.training import sources


@dataclass(frozen=True)
class SpyConfig:
    """Always takes action 0, and notes what it is given to learn from."""

    replay: ReplayConfig
    rollout_length: int = 5

    def build(self, spec):
        return Spy(Plan(self.rollout_length, self.replay), spec.action)


class Spy(RandomAgent):
    def init(self, key):
        return State((), {"count": jnp.int32(0), "environments": jnp.zeros(10)})

    def act(self, policy, carry, step, key, *, explore):
        return jnp.zeros(len(step.reward), jnp.int32), carry, ()

    def learn(self, state, batch, progress, key):
        name, _, time = batch.steps.obs[0].T
        learner = {
            "count": state.learner["count"] + 1,
            "environments": state.learner["environments"].at[(name * 10).astype(int)].add(1),
        }
        # Only an episode's first move has an error.
        metrics = {"first": jnp.mean(time == 0), "weight": batch.weight.mean()}
        return State((), learner), metrics, jnp.where(time == 0, 1.0, 0.01)


@pytest.fixture(params=["host", "device"])
def run(run, request):
    return partial(run, replay_on=request.param)


def spy(run, folder, total_steps, num_envs=2, exact_resume_seconds=60, **replay):
    config = SpyConfig(ReplayConfig(**{"batch_size": 16, "warm_up_steps": 0} | replay))
    task = {"env": probe("Count"), "num_envs": num_envs, "log_every": 1, "schedule_steps": 10**6}
    task["exact_resume_seconds"] = exact_resume_seconds
    return run(**task, agent=config, total_steps=total_steps, run_dir=folder)


@pytest.mark.parametrize(
    ("num_envs", "steps_per_update", "updates"), [(1, 10, 46), (7, 10, 46), (16, 0.1, 4600)]
)
def test_updates_keep_their_ratio_to_steps(run, tmp_path, num_envs, steps_per_update, updates):
    run_dir = spy(
        run, tmp_path / "r", 560, num_envs, steps_per_update=steps_per_update, warm_up_steps=100
    )
    assert saved_state(run_dir).learner["count"] == updates
    for row in logged_metrics(run_dir):
        assert row["updates"] == max(row["step"] - 100, 0) * updates // 460


def test_many_gradient_steps_are_split_into_equal_groups(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "DISPATCH_BYTES", 3 * 16 * 46)
    monkeypatch.setattr(sources, "SCAN_SAMPLES", 3 * 16)
    sizes, share = [], sources.ReplayClock.steps_per_group
    monkeypatch.setattr(
        sources.ReplayClock, "steps_per_group", lambda *x: sizes.append(share(*x)) or sizes[-1]
    )
    assert saved_state(spy(run, tmp_path / "r", 20)).learner["count"] == 20
    assert sizes == [3]  # of 10 after each rollout


def test_the_warm_up_is_random_and_does_not_repeat_at_resume(run, tmp_path, capsys):
    for budget in 100, 240, 300:
        rows = logged_metrics(spy(run, tmp_path / "r", budget, warm_up_steps=200))
        assert ("nothing is learned yet" in capsys.readouterr().err) == (budget < 200)
    shares = [row["action/frequency_0"] for row in rows]
    assert np.mean(shares[:20]) == pytest.approx(1 / 3, abs=0.1) and max(shares[:20]) < 1
    assert shares[20:] == [1] * 10


def test_the_other_kind_of_replay_opens_the_rows_and_priorities(run, tmp_path):
    settings = {"prioritised": True, "priority_exponent": 1.0, "importance_exponent": 1.0}
    run_dir = spy(run, tmp_path / "r", 600, **settings)
    before, old = logged_metrics(run_dir)[-1], saved_state(run_dir).learner["environments"]
    assert before["first"] > 0.8  # a fifth of the moves
    other = partial(run, replay_on="host" if run.keywords["replay_on"] == "device" else "device")
    after = logged_metrics(spy(other, run_dir, 610, exact_resume_seconds=0, **settings))[-1]
    assert after["first"] > 0.8 and after["weight"] < 0.85
    assert after["replay_size"] == before["replay_size"] + 12
    # The resumed run's environments have other names, yet most samples are of the old ones.
    drawn = saved_state(run_dir).learner["environments"] - old
    assert drawn[old > 0].sum() > 0.8 * drawn.sum() > 0


DQN = DQNConfig(
    rollout_length=5,
    target_period=501,
    replay=ReplayConfig(capacity=500, batch_size=4, warm_up_steps=0, steps_per_update=10),
    network=NetworkConfig(hidden_sizes=(4,)),
)


def test_target_copies_keep_their_period_for_any_number_of_environments(run, tmp_path):
    learners = [
        saved_state(run(agent=DQN, num_envs=n, total_steps=1120, run_dir=tmp_path / str(n))).learner
        for n in (1, 7, 16)
    ]
    chex.assert_trees_all_equal(*((extra(x, "count"), x.target_age) for x in learners), (112, 118))


@pytest.mark.parametrize(
    ("replay", "message"),
    [
        ({"capacity": 10**10}, r"10,000,000,000 steps needs 70,770\.0 GB.*--agent.replay.capacity"),
        ({"capacity": 19}, "capacity of at least 20"),
        ({"batch_size": 10**9}, "--agent.replay.batch-size"),
    ],
)
def test_replay_that_cannot_work_is_refused_before_the_folder_is_made(
    run, tmp_path, replay, message
):
    with pytest.raises(InputError, match=message):
        run(env="Pong", agent=replace(DQN, replay=replace(DQN.replay, **replay)))
    assert not (tmp_path / "run").exists()

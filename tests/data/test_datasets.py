"""A data set is a replay, so an offline agent gets all that replay has."""

from dataclasses import dataclass, replace

import chex
import numpy as np
import pytest

import jaxrl
from jaxrl.agents.dqn import DQN, DQNConfig
from jaxrl.core import Offline
from jaxrl.testing import probe
from jaxrl.testing.trial import logged_metrics, saved_state
from tests import candidates
from tests.agents.test_bc import CLONER, record


@dataclass(frozen=True)
class OfflineDQN(DQN):
    @property
    def plan(self):
        return replace(super().plan, offline=Offline(updates=100, held_out=0.25))


@dataclass(frozen=True)
class OfflineDQNConfig(DQNConfig):
    def make_agent(self, spec, prepare):
        return OfflineDQN(self, spec, prepare)


@pytest.mark.parametrize("place", ["host", "device"])
def test_prioritised_windows_give_the_known_value_and_resume_exactly(run, tmp_path, place):
    rng, task = np.random.default_rng(0), {"env": "CartPole", "max_episode_steps": 5}
    demos = record(tmp_path / "demos", lambda obs: rng.integers(2), episodes=12, **task)
    replay = replace(candidates.PRIORITISED, warm_up_steps=0)
    agent = OfflineDQNConfig(**vars(candidates.DQN) | {"replay": replay, "discount": 0.5})
    task |= {"agent": agent, "demonstrations": demos, "replay_on": place, "log_every": 1}
    whole = run(**task, total_steps=256, run_dir=tmp_path / "whole")
    for steps in 128, 256:
        parts = run(**task, total_steps=steps, schedule_steps=256)
    chex.assert_trees_all_equal(saved_state(whole), saved_state(parts))
    last = logged_metrics(parts)[-1]  # every step pays 1, and a time limit bootstraps
    assert (last["q"], last["held_out/q"]) == pytest.approx((2, 2), abs=0.1)
    assert last["updates"] == 400 and not (parts / "replay").exists()


@pytest.mark.parametrize("place", [pytest.param("host", marks=pytest.mark.thorough), "device"])
def test_several_seeds_clone_in_one_program(tmp_path, place):
    demos = record(tmp_path / "demos", lambda obs: 5 + int(obs[2]) % 3, 8, env=probe("Count"))
    settings = {"demonstrations": demos, "run_dir": tmp_path / "runs", "replay_on": place}
    config = jaxrl.Config(env=probe("Count"), agent=CLONER, total_steps=320, num_envs=4, **settings)
    for result in jaxrl.train_seeds(config, [1, 2]):
        played = jaxrl.rollout(result.run_dir, trust=True)
        assert played.actions.tolist() == [[5, 6, 7, 5, 6]]

import gzip
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from jaxrl.agents.dqn import DQNConfig
from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan, ReplayConfig
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.training.callbacks import Profile


@dataclass(frozen=True)
class Careless(RandomAgent):
    def learn(self, state, batch, progress, key):
        count = int(batch.steps.reward.sum())  # possible only without jit
        return state, {"loss": jnp.sqrt(jnp.float32(-count))}, None


@dataclass(frozen=True)
class CarelessConfig:
    def build(self, spec):
        return Careless(Plan(2), spec.action)


def test_debug_stops_at_the_line_that_made_the_first_nan(run):
    with pytest.raises(FloatingPointError, match="sqrt") as failure:
        run(agent=CarelessConfig(), debug=True)
    assert any("jnp.sqrt" in str(entry.statement) for entry in failure.traceback)
    assert not jax.config.jax_disable_jit and not jax.config.jax_debug_nans


def test_profile_writes_a_trace_of_collecting_and_learning(run):
    [trace] = run(agent=RandomConfig(rollout_length=16), profile=True).glob(
        "profile/**/perfetto_trace.json.gz"
    )
    content = gzip.decompress(trace.read_bytes())
    assert b'"collect"' in content and b'"learn"' in content


def test_the_profile_and_the_latest_metrics_wait_for_an_update(run, monkeypatch):
    profiled, seen = [], []
    monkeypatch.setattr(Profile, "after_update", lambda _: profiled.append(len(seen)))
    replay = ReplayConfig(capacity=256, batch_size=4, warm_up_steps=32, steps_per_update=32)
    agent = DQNConfig(rollout_length=4, replay=replay, network=NetworkConfig(hidden_sizes=(8,)))
    run([lambda progress: seen.append(bool(progress.metrics))], agent=agent)
    assert not seen[1] and seen[-1] and seen == sorted(seen)
    assert profiled[0] == seen.index(True) and len(profiled) < sum(seen)

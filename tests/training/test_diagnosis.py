import gzip
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from jaxrl.agents.uniform import RandomAgent, RandomConfig
from jaxrl.core import Plan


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
    [trace] = run(agent=RandomConfig(16), profile=True).glob("profile/**/perfetto_trace.json.gz")
    content = gzip.decompress(trace.read_bytes())
    assert b'"collect"' in content and b'"learn"' in content

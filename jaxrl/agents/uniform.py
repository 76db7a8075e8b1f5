"""Uniformly random actions: the baseline, and the smallest example of the protocol."""

from dataclasses import dataclass

import jax

from jaxrl.core import (
    Agent,
    Array,
    Discrete,
    Metrics,
    Plan,
    PyTree,
    Space,
    Spec,
    State,
    TimeStep,
    Trajectory,
)
from jaxrl.errors import require_range


@dataclass(frozen=True)
class RandomConfig:
    """Uniformly random actions."""

    rollout_length: int = 125
    """Steps of each environment per compiled call."""

    def __post_init__(self) -> None:
        require_range(self, "rollout_length", 1)

    def build(self, spec: Spec) -> Agent:
        return RandomAgent(Plan(self.rollout_length), spec.action)


@dataclass(frozen=True)
class RandomAgent:
    plan: Plan
    action: Space

    def init(self, key: Array) -> State:
        return State((), ())

    def init_carry(self, policy: PyTree, env_ids: Array, key: Array) -> PyTree:
        return ()

    def act(
        self, policy: PyTree, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        batch = len(step.reward)
        if isinstance(self.action, Discrete):
            return jax.random.randint(key, (batch,), 0, self.action.size), carry, ()
        return jax.random.uniform(key, (batch, self.action.size), minval=-1, maxval=1), carry, ()

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        return state, {}, None

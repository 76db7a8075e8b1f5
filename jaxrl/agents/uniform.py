"""Uniformly random actions: the baseline, and the smallest example of the protocol."""

from dataclasses import dataclass

from jaxrl.core import Agent, Array, Metrics, Plan, PyTree, Space, Spec, State, TimeStep, Trajectory
from jaxrl.errors import require_range
from jaxrl.spaces.choices import random_actions


@dataclass(frozen=True, kw_only=True)
class RandomConfig:
    """Uniformly random actions."""

    rollout_length: int = 125
    """Steps of each environment per compiled call."""

    def __post_init__(self) -> None:
        require_range(self, "rollout_length", 1)

    def build(self, spec: Spec) -> Agent:
        """Builds the agent."""
        return RandomAgent(Plan(self.rollout_length), spec.action)


@dataclass(frozen=True)
class RandomAgent:
    """An agent that acts uniformly at random and learns nothing."""

    plan: Plan
    action: Space

    def init(self, key: Array) -> State:
        """Returns an empty state."""
        return State((), ())

    def init_carry(self, policy: PyTree, env_ids: Array, key: Array) -> PyTree:
        """Returns an empty carry."""
        return ()

    def act(
        self, policy: PyTree, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Samples uniformly random legal actions, whether exploring or not."""
        return random_actions(self.action, len(step.reward), key, step.action_mask), carry, ()

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, None]:
        """Returns the state unchanged."""
        return state, {}, None

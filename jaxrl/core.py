"""The data types and the agent protocol that every other module speaks."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax

Array: TypeAlias = jax.Array
PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Discrete:
    """The integers 0 to size - 1."""

    size: int


@dataclass(frozen=True)
class Box:
    """An array. As an action it is flat, and [-1, 1] spans the environment's bounds."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Space: TypeAlias = Discrete | Box


@dataclass(frozen=True)
class Spec:
    """What an agent is built for. Shapes are those of one environment."""

    obs: Space | dict[str, Space]
    action: Space
    num_envs: int


class TimeStep(NamedTuple):
    obs: PyTree
    reward: Array  # the reward that arrived with obs
    first: Array
    last: Array
    terminal: Array  # last and not terminal: a time limit


class Trajectory(NamedTuple):
    """Rows of a stream. The row after `last` starts an episode, and is no transition."""

    steps: TimeStep  # [T+1, B]
    action: Array  # [T, B]
    extras: PyTree  # [T, B], as act returned them
    carry: PyTree  # [B], before row 0
    weight: Array  # [B], importance weights, else ones


class State(NamedTuple):
    policy: PyTree  # all that act needs: weights and statistics
    learner: PyTree  # the rest, such as the optimiser


@dataclass(frozen=True)
class Plan:
    """What an agent asks of the training loop."""

    rollout_length: int


class Player(Protocol):
    """The half of an agent that an actor needs. Arrays lead with the environment axis B."""

    @property
    def plan(self) -> Plan: ...

    def init_carry(self, policy: PyTree, env_ids: Array, key: Array) -> PyTree:
        """What `act` hands from one step to the next."""

    def act(
        self, policy: PyTree, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """The action, the next carry, and extras that come back to `learn`."""


class Agent(Player, Protocol):
    """Four pure functions."""

    def init(self, key: Array) -> State: ...

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, Array | None]:
        """The next state, scalar metrics, and replay priorities if any.

        `progress` rises from 0 to 1 over the run's schedule horizon, and then stays at 1.
        """


class AgentConfig(Protocol):
    """A frozen dataclass of JSON values."""

    def build(self, spec: Spec) -> Agent: ...


def on_cpu() -> bool:
    """Whether the code being traced will run on a CPU, where other formulations are faster."""
    device = jax.config.values["jax_default_device"] or jax.devices()[0]
    return bool(getattr(device, "platform", device) == "cpu")

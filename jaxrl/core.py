"""The data types and the agent protocol that all other modules share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax

from jaxrl.errors import require_range
from jaxrl.spaces.kinds import Box as Box
from jaxrl.spaces.kinds import Discrete as Discrete
from jaxrl.spaces.kinds import Hybrid as Hybrid
from jaxrl.spaces.kinds import MultiDiscrete as MultiDiscrete
from jaxrl.spaces.kinds import Space as Space

Array: TypeAlias = jax.Array
PyTree: TypeAlias = Any
Metrics: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Spec:
    """The spaces and sizes that an agent is built for. Shapes are those of one environment."""

    obs: Space | dict[str, Space]
    action: Space
    num_envs: int
    time_limit: int | None = None  # of an episode, in agent steps, if one is known
    masked: bool = False  # time steps have an `action_mask`
    info_keys: tuple[str, ...] = ()  # the entries of their `info`
    actor_keys: tuple[str, ...] | None = None  # the entries of `obs` that it reads; None is all
    critic_keys: tuple[str, ...] | None = None
    takes_turns: bool = False  # two players do, in a zero-sum game, and time steps have a `player`
    agents: int = 1  # that act at once in each game. Each counts among `num_envs`


class TimeStep(NamedTuple):
    """An observation, the reward that came with it, and flags for an episode's start and end."""

    obs: PyTree
    reward: Array
    first: Array
    last: Array
    terminal: Array  # the episode ended for good; `last` without it is a time limit
    action_mask: Any = None  # [..., sum(action.sizes)]: true where a choice is legal
    info: Any = None  # a number for each key of --log-info, which arrived with obs
    # In a game in turns: who sees obs and moves next, 0 being the game's first mover. The reward
    # is that of whoever moved last.
    player: Any = None


class Trajectory(NamedTuple):
    """A batch of B sequences of T actions, with the T + 1 time steps around them.

    The row after `last` starts a new episode, so the step into it is not a transition.
    """

    steps: TimeStep  # [T+1, B]
    action: Array  # [T, B]
    extras: PyTree  # [T, B], as act returned them
    carry: PyTree  # [B], before row 0; None from replay
    weight: Array  # [B], importance weights, else ones

    def along_envs(self, function: Callable[..., PyTree], *others: "Trajectory") -> "Trajectory":
        """Applies function(axis, field, that field of `others`), where `axis` is the field's B."""
        axes = Trajectory(1, 1, 1, 0, 0)  # type: ignore[arg-type]
        return Trajectory(*map(function, axes, self, *others))


class State(NamedTuple):
    """An agent's state: the policy that actors use, and what only the learner needs."""

    policy: PyTree  # all that act needs: weights and statistics
    learner: PyTree  # the rest, such as the optimiser


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """The replay buffer: its size, and how and how often it is sampled."""

    capacity: int = 1_000_000
    """Steps kept, over all environments."""
    batch_size: int = 256
    """Samples per gradient step."""
    warm_up_steps: int = 1000
    """Steps with uniformly random actions before the first update."""
    warm_up_noise: Literal["fresh", "held", "auto"] = "fresh"
    """A held action lasts a random while, and carries further. Auto follows from the actions."""
    steps_per_update: float = 1.0
    """Steps, over all environments, for each gradient step. 0.5 is two updates a step."""
    prioritised: bool = False
    """Draw in proportion to a power of the last error, instead of uniformly."""
    priority_exponent: float = 0.6
    """Alpha: that power."""
    importance_exponent: float = 0.4
    """Beta of the importance weights at the start."""
    final_importance_exponent: float = 1.0
    """Beta moves linearly to this over the schedule."""
    hindsight: Literal["off", "future", "final"] = "off"
    """Replay a step with a goal that its episode achieved: at any later step, or at its last."""
    hindsight_share: float = 0.8
    """The share of the samples that get such a goal. 0.8 is the paper's k = 4."""
    dataset_share: float = 0.5
    """With --dataset and a budget in steps, the share of each batch that comes from it."""
    sequence_length: int = 16
    """With memory, a batch's samples come in sequences of this many consecutive steps."""
    burn_in: int = 8
    """With memory, steps before each sequence that only refresh the stored state."""

    def __post_init__(self) -> None:
        require_range(self, "capacity batch_size", 1, 10**15)
        require_range(self, "warm_up_steps", 0)
        require_range(self, "sequence_length", 1, 10**4)
        require_range(self, "burn_in", 0, 10**4)
        require_range(self, "dataset_share", 0, 0.99)
        require_range(self, "steps_per_update", 1e-3)
        require_range(self, "priority_exponent hindsight_share", 0, 1)
        require_range(self, "importance_exponent final_importance_exponent", 0, 1)


@dataclass(frozen=True, kw_only=True)
class CloningConfig:
    """How demonstrations are sampled for behaviour cloning."""

    batch_size: int = 256
    """Steps per gradient step."""
    updates: int = 50
    """Gradient steps after each rollout, or with --total-updates in each round."""
    held_out: float = 0.1
    """This share of the episodes, rounded up, is only tested on. One is always learned from."""

    def __post_init__(self) -> None:
        require_range(self, "batch_size updates", 1, 10**9)
        require_range(self, "held_out", 0, 1)


class Offline(NamedTuple):
    """How an agent learns from a data set alone. Any rollouts only show how well it plays."""

    updates: int  # in a round
    held_out: float  # the share of the episodes that is only tested on


@dataclass(frozen=True)
class Plan:
    """What an agent asks of the training loop and of the evaluator."""

    rollout_length: int
    replay: ReplayConfig | None = None  # None: learn from each rollout, once
    window: int = 1  # T of a replay batch. Row 0 is always a transition
    evaluation_epsilon: float | None = None  # score greedily, with this share of random actions
    tolerates_lag: bool = True  # may learn from rollouts that an older policy played
    restarts: bool = False  # each rollout starts new episodes everywhere, with a new carry
    offline: Offline | None = None  # it clones: the replay is a data set, and there are no critics
    minibatches: int = 1  # into which `learn` splits a rollout
    keeps_endings: bool = False  # hindsight may not end an episode where its new goal is reached
    needed_keys: tuple[str, ...] | None = None  # the entries that actions depend on; None is all
    held_noise_steps: int = 0  # without replay: the first steps, in which `act` gets keys again
    takes_dataset: bool = False  # `learn` needs no extras, so others' steps serve as its own
    takes_turns: bool = False  # it plays both sides of a game in turns, and nothing else

    @property
    def warm_up_steps(self) -> int:
        """The run's first steps, which fill any replay at random, and may hold their noise."""
        return self.replay.warm_up_steps if self.replay else self.held_noise_steps

    @property
    def has_critics(self) -> bool:
        """Whether it learns values from replay."""
        return bool(self.replay and not self.offline)

    @property
    def holds_warm_up(self) -> bool:
        """Whether they hold it."""
        return self.replay.warm_up_noise == "held" if self.replay else self.held_noise_steps > 0


class Player(Protocol):
    """The acting half of an agent. Arrays lead with the environment axis B."""

    @property
    def plan(self) -> Plan:
        """What the agent asks of the training loop and of the evaluator."""

    def init_carry(self, policy: PyTree, env_ids: Array, key: Array) -> PyTree:
        """Returns the initial carry: the state that `act` passes from one step to the next."""

    def act(
        self, policy: PyTree, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        """Chooses actions. Returns them, the next carry, and extras that `learn` will receive."""


class Agent(Player, Protocol):
    """An RL algorithm as four pure functions: `init`, `init_carry`, `act` and `learn`."""

    def init(self, key: Array) -> State:
        """Returns the initial policy and learner state."""

    def learn(
        self, state: State, batch: Trajectory, progress: Array, key: Array
    ) -> tuple[State, Metrics, Array | None]:
        """Learns from a batch. Returns the next state, scalar metrics, and any replay priorities.

        `progress` rises from 0 to 1 over the run's schedule horizon, and then stays at 1.
        """


@runtime_checkable
class Inspectable(Protocol):
    """What an agent may add, for a loaded policy's `distribution` and `values`."""

    def action_distribution(self, policy: PyTree, carry: PyTree, step: TimeStep) -> Any:
        """The distribution that `act` samples from."""

    def estimate(self, state: State, carry: PyTree, step: TimeStep, action: Array) -> Array:
        """The critic's values: [B] of the observations or of `action`, or [B, actions]."""


@runtime_checkable
class Annotating(Protocol):
    """What an agent may add, if its extras must not be zeros in a data set."""

    def annotate(self, episode: Trajectory) -> PyTree:
        """The extras of one recorded episode, as NumPy arrays [T, 1]."""


class AgentConfig(Protocol):
    """An agent's hyperparameters, as a frozen dataclass of JSON values."""

    def build(self, spec: Spec) -> Agent:
        """Builds the agent for the environments that `spec` describes."""


def nbytes(tree: PyTree) -> int:
    """The bytes in a tree of arrays, or of their shapes and types."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))

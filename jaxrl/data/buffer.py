"""A replay buffer: the latest rows of every environment's stream, read back as windows.

Rows are numbered from the run's start, and row r of environment e lies at [r % length, e]. A row
holds a step, and the action and extras that answered it. The newest row has no answer yet.

The methods map one `ReplayState` to the next. They are written once for NumPy arrays, which
host.py changes in place, and for JAX arrays, on which device.py makes them pure.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Player, PyTree, ReplayConfig, Spec, TimeStep, Trajectory
from jaxrl.data import hindsight
from jaxrl.envs.goals import Goals
from jaxrl.errors import require
from jaxrl.spaces.shapes import placeholders

MINIMUM_ERROR = 1e-6  # so that every window can be sampled again
PRIORITY_BYTES = 32  # for each slot, at most


class Row(NamedTuple):
    """What is stored for one step. In a buffer each array is [length, environments, ...]."""

    step: Any  # a TimeStep, with only the newest frame of each stack
    action: Any
    extras: PyTree
    age: Any  # how many of the stack's older frames are earlier rows; the rest repeat the oldest
    episode: Any = None  # with hindsight, a number that rises from each episode to the next


class ReplayState(NamedTuple):
    """The content of a buffer. Without priorities, the last two are None."""

    columns: Any  # a Row; or None on a device, if they are a data set's and kept apart
    priorities: Any  # a sum tree of each slot's error to the power alpha; 0 where no window starts
    highest: Any  # of all priorities so far. New windows get it


class Cursor(NamedTuple):
    """Where a rollout goes, and the rows at which a window can start once it is there."""

    head: Any  # the row of its first step
    continues: Any  # whether the rollout before it ended with that step
    first: Any  # windows start in range(first, stop)
    stop: Any


class Sample(NamedTuple):
    """Where windows start, and their importance weights. Each field is [batches, batch size]."""

    rows: Any
    envs: Any
    weight: Any
    to_goal: Any = None  # with hindsight, the steps to the one that achieved the new goal, or 0


class ReplayBuffer(ABC):
    """The shape of a buffer and the operations on it. It holds no data itself."""

    xp: Any  # numpy or jax.numpy

    def __init__(
        self,
        example: Trajectory,
        depths: PyTree,
        config: ReplayConfig,
        window: int,
        goals: Goals | None = None,
    ) -> None:
        """`example` gives shapes and types, and `depths` the frames in each observation's stack.

        With `goals`, windows are relabelled in hindsight.
        """
        self.config, self.num_envs, self.window = config, example.weight.shape[0], window
        self.example, self._depths, self.goals = example, depths, goals
        self._history = max(jax.tree.leaves(depths)) - 1
        self.length = -(-config.capacity // self.num_envs) + self._history + window

        def frame(x: Any, depth: int) -> Any:
            return jax.ShapeDtypeStruct((1, 1, math.prod(x.shape[2:]) // depth), x.dtype)

        steps = example.steps._replace(obs=jax.tree.map(frame, example.steps.obs, depths))
        age, episode = np.zeros((1, 1), np.int16), goals and np.zeros((1, 1), np.int32)
        self._row = Row(steps, example.action, example.extras, age, episode)

    @property
    def nbytes(self) -> int:
        """The memory that a full buffer takes."""
        return _row_bytes(self._row) * self.length * self.num_envs + self.priority_bytes

    @property
    def priority_bytes(self) -> int:
        """The part of that which its priorities take."""
        return self.config.prioritised * PRIORITY_BYTES * self.length * self.num_envs

    @property
    def window_bytes(self) -> int:
        """The memory that one gathered window takes."""
        example = self.example
        return _row_bytes((example.steps, example.action, example.extras)) * (self.window + 1)

    def empty_columns(self, zeros: Callable[..., np.ndarray] = np.zeros) -> Row:
        """NumPy arrays of zeros, which take memory only as they are written."""
        size = self.length, self.num_envs
        return jax.tree.map(lambda x: zeros(size + x.shape[2:], x.dtype), self._row)

    def init(
        self, columns: Row | None = None, priorities: np.ndarray | None = None, highest: float = 1.0
    ) -> ReplayState:
        """An empty buffer, or one with saved columns and the priorities of their first rows."""
        columns = columns or self.empty_columns()
        if not self.config.prioritised:
            return ReplayState(columns, None, None)
        weights = np.zeros(self.length * self.num_envs)
        if priorities is not None:
            weights[: priorities.size] = priorities.ravel()
        return ReplayState(columns, *self._priorities(weights, highest))

    def starts(self, newest: int) -> range:
        """The rows whose whole window is stored, with every frame of its stacks."""
        overwritten = newest + 1 - self.length
        return range(
            overwritten + self._history if overwritten > 0 else 0, newest + 1 - self.window
        )

    def cursor(self, newest: int, continues: bool, rollout_length: int) -> Cursor:
        """The cursor of the rollout that follows row `newest`, which is -1 in an empty buffer."""
        head = newest if continues else newest + 1
        starts = self.starts(head + rollout_length)
        return Cursor(head, np.bool_(continues), starts.start, starts.stop)

    def add(
        self, state: ReplayState, cursor: Cursor, rollout: Trajectory, reset: Any
    ) -> ReplayState:
        """Stores a rollout. `reset` [T, B] marks the steps that started a game, with new stacks."""
        xp, (step, action, extras, age, episode) = self.xp, state.columns
        rows = (cursor.head + xp.arange(len(reset) + 1)) % self.length
        # Episodes that a stop cut short end like those at a time limit.
        before = (rows[:1] - 1) % self.length
        step = step._replace(
            last=self._put(step.last, before, step.last[before] | ~cursor.continues)
        )
        if self._history:
            time, first_age = xp.arange(1, len(rows))[:, None], age[rows[:1]] * cursor.continues
            born = xp.maximum.accumulate(xp.where(reset, time, -first_age), axis=0)
            ages = xp.concatenate([first_age, xp.minimum(time - born, self._history)])
            age = self._put(age, rows, ages)

        def put(columns: PyTree, rows: Any, values: PyTree) -> PyTree:
            return jax.tree.map(lambda x, new: self._put(x, rows, new), columns, values)

        frames = jax.tree.map(lambda x: x[:, :, -1], self._stacks(rollout))
        step = put(step, rows, rollout.steps._replace(obs=frames))
        action, extras = put((action, extras), rows[:-1], (rollout.action, rollout.extras))
        if self.goals:  # after both writes to `last`, or a GPU copies that column
            ended = step.last[(rows - 1) % self.length]
            episode = self._put(episode, rows, episode[before] + xp.cumsum(ended, axis=0))
        state = state._replace(columns=Row(step, action, extras, age, episode))
        return self._prioritise_new(state, cursor, len(reset)) if state.priorities else state

    def can_rebuild(self, rollout: Trajectory, reset: Any) -> Any:
        """Whether each stack is its predecessor moved on by a frame, or one frame repeated."""
        intact = np.True_
        for x in jax.tree.leaves(self._stacks(rollout)):
            if x.shape[2] > 1:
                shifted = (x[1:, :, :-1] == x[:-1, :, 1:]).all(axis=(2, 3))
                intact &= (shifted | reset).all() & self._repeat_one_frame(x[1:], reset)
        return intact

    def sample(
        self, state: ReplayState, cursor: Cursor, shape: tuple[int, int], random: Any, progress: Any
    ) -> Sample:
        """Picks windows that start with a transition: any alike, or by priority (Schaul 2016).

        `random` is a NumPy generator on the host, and a key on a device. A state without its
        priorities is sampled uniformly.
        """
        if self.goals:
            random, for_goals = self._split(random)
        if state.priorities is not None:
            sample = self._sample_by_priority(state, cursor, shape, random, progress)
        else:
            rows, envs = self._sample_uniformly(state, cursor, shape, random)
            sample = Sample(rows, envs, self.xp.ones(shape, np.float32))
        if not self.goals:
            return sample
        episode, newest = state.columns.episode, cursor.stop + self.window - 1
        left = hindsight.steps_to_episode_end(self.xp, episode, sample.rows, sample.envs, newest)
        fractions = self._fractions((2, *shape), for_goals)
        return sample._replace(
            to_goal=hindsight.steps_to_goal(self.xp, self.config, left, fractions)
        )

    def _sample_by_priority(
        self, state: ReplayState, cursor: Cursor, shape: tuple[int, int], random: Any, progress: Any
    ) -> Sample:
        # A batch takes one window from each of its equal shares of the total.
        shares = self.xp.arange(shape[1])[None] + self._fractions(shape, random)
        slots = state.priorities.find(shares / shape[1])
        weights = state.priorities.weights[slots]
        first, last = self.config.importance_exponent, self.config.final_importance_exponent
        beta = first * (1 - progress) + last * progress
        importance = (weights.min(axis=1, keepdims=True) / weights) ** beta
        places, envs = self.xp.divmod(slots, self.num_envs)
        rows = cursor.first + (places - cursor.first) % self.length
        return Sample(rows, envs, importance.astype(np.float32))

    def gather(self, state: ReplayState, sample: Sample) -> Trajectory:
        """The windows that start at [..., B] -> a trajectory of [..., window + 1, B]."""
        xp, (step, action, extras, age, _) = self.xp, state.columns
        rows = xp.stack([sample.rows + later for later in range(self.window + 1)], -2)
        envs = sample.envs[..., None, :]
        slots = self.slots(rows, envs)

        def take(column: Any, slots: Any) -> Any:
            return column.reshape(-1, *column.shape[2:]).take(slots, axis=0, mode="clip")

        def stacks(column: Any, depth: int, example: Any) -> Any:
            wanted = slots
            if depth > 1:
                ages = take(age, slots)
                back = xp.stack([xp.minimum(x, ages) for x in reversed(range(depth))], -1)
                wanted = self.slots(rows[..., None] - back, envs[..., None])
            return take(column, wanted).reshape(slots.shape + example.shape[2:])

        obs = jax.tree.map(stacks, step.obs, self._depths, self.example.steps.obs)
        steps = jax.tree.map(lambda x: take(x, slots), step._replace(obs=None))._replace(obs=obs)
        action, extras = jax.tree.map(lambda x: take(x, slots[..., :-1, :]), (action, extras))
        if self.goals:
            to_goal, key = sample.to_goal[..., None, :], "achieved_goal"
            goal = take(step.obs[key], self.slots(rows[..., :1, :] + to_goal, envs))
            goal = goal.reshape(to_goal.shape + self.example.steps.obs[key].shape[2:])
            steps = hindsight.relabel(xp, self.goals, steps, goal, to_goal > 0)
        return Trajectory(steps, action, extras, None, sample.weight)

    def reprioritise(
        self, state: ReplayState, cursor: Cursor, sample: Sample, errors: Any, learned: Any = True
    ) -> ReplayState:
        """Gives new errors to the sampled windows that were `learned` from and are still stored."""
        xp, tree, slots = self.xp, state.priorities, self.slots(sample.rows, sample.envs)
        errors = xp.abs(errors).astype(tree.weights.dtype)
        weights = (errors + MINIMUM_ERROR) ** self.config.priority_exponent
        weights = xp.where((sample.rows >= cursor.first) & learned, weights, tree.weights[slots])
        highest = xp.maximum(state.highest, weights.max())
        return state._replace(priorities=tree.set(slots, weights), highest=highest)

    def is_transition(self, state: ReplayState, rows: Any, envs: Any) -> Any:
        """Whether the step after each of these belongs to the same episode."""
        return ~state.columns.step.last[rows % self.length, envs]

    def slots(self, rows: Any, envs: Any) -> Any:
        """The places of these rows in a column whose first two axes are joined."""
        return rows % self.length * self.num_envs + envs

    def _prioritise_new(self, state: ReplayState, cursor: Cursor, added: int) -> ReplayState:
        """Windows that were overwritten get priority 0, and those now complete the highest."""
        xp, envs = self.xp, self.xp.arange(self.num_envs)[None]
        # Overwriting a frame also rules out the later rows whose stacks use it. And a rollout that
        # does not continue has a row more.
        gone = cursor.first - xp.arange(1, added + 2 + self._history)
        touched = xp.concatenate([gone, cursor.stop - xp.arange(1, added + 2)])[:, None]
        rows = cursor.first + (touched - cursor.first) % self.length  # that now hold those places
        is_new = rows >= cursor.stop - added - ~cursor.continues
        tree, slots = state.priorities, self.slots(rows, envs)
        highest = state.highest * self.is_transition(state, rows, envs)
        weights = xp.where(is_new, highest, tree.weights[slots]) * (rows < cursor.stop)
        return state._replace(priorities=tree.set(slots, weights))  # once, or a GPU copies the tree

    def _stacks(self, rollout: Trajectory) -> PyTree:
        """The observations as [T+1, B, depth, frame]."""
        return jax.tree.map(
            lambda x, depth: x.reshape(*x.shape[:2], depth, -1), rollout.steps.obs, self._depths
        )

    @abstractmethod
    def _put(self, column: Any, places: Any, values: Any) -> Any:
        """The column with these rows written."""

    @abstractmethod
    def _repeat_one_frame(self, stacks: Any, where: Any) -> Any:
        """Whether every stack at which `where` holds is one frame repeated."""

    @abstractmethod
    def _priorities(self, weights: np.ndarray, highest: float) -> tuple[Any, Any]:
        """The `priorities` and `highest` of a `ReplayState`."""

    @abstractmethod
    def _split(self, random: Any) -> Any:
        """Two sources of random numbers from one."""

    @abstractmethod
    def _fractions(self, shape: tuple[int, ...], random: Any) -> Any:
        """Uniform numbers in [0, 1)."""

    @abstractmethod
    def _sample_uniformly(
        self, state: ReplayState, cursor: Cursor, shape: tuple[int, int], random: Any
    ) -> tuple[Any, Any]:
        """The rows and environments of windows that start with a transition."""


def example_rollout(agent: Player, policy: PyTree, spec: Spec) -> Trajectory:
    """The shapes and types of a trajectory, with T = 1 for every field."""

    def act(policy: PyTree, obs: PyTree) -> Trajectory:
        key, zeros = jax.random.key(0), jnp.zeros(spec.num_envs)
        mask = jnp.ones((spec.num_envs, sum(spec.action.sizes)), bool) if spec.masked else None
        no, info = zeros.astype(bool), dict.fromkeys(spec.info_keys, zeros) or None
        player = zeros.astype(jnp.int32) if spec.takes_turns else None
        step = TimeStep(obs, zeros, no, no, no, mask, info, player)
        carry = agent.init_carry(policy, jnp.arange(spec.num_envs), key)
        action, _, extras = agent.act(policy, carry, step, key, explore=True)
        steps, action, extras = jax.tree.map(lambda x: x[None], (step, action, extras))
        return Trajectory(steps, action, extras, None, zeros)

    return jax.eval_shape(act, policy, placeholders(spec.obs, spec.num_envs))


def require_rebuilt(stacks_intact: Any) -> None:
    """Refuses the rollouts for which `can_rebuild` was false."""
    require(
        stacks_intact,
        "Replay keeps each frame once, but the wrapper changes the older frames of a stack. "
        "Stack them after it: --atari.frame-stack 1 --transform.frame-stack 4.",
    )


def _row_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape[2:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))

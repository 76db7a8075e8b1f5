"""The latest rows of every environment's stream, read back as windows.

Rows are numbered from the run's start, and row r of environment e lies at [r % length, e]. A row
holds a step, and the action and extras that answered it. The newest row has no answer yet.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import PyTree, Trajectory
from jaxrl.errors import require


class Row(NamedTuple):
    step: Any  # a TimeStep, with only the newest frame of each stack
    action: Any
    extras: PyTree
    age: Any  # how many of the stack's older frames are earlier rows; the rest repeat the oldest


class Ring:
    def __init__(self, example: Trajectory, depths: PyTree, capacity: int, window: int) -> None:
        """`example` gives shapes and types, and `depths` the frames in each observation's stack."""
        self.num_envs, self.window = example.weight.shape[0], window
        self.newest = -1
        self._example, self._depths = example, depths
        self._history = max(jax.tree.leaves(depths)) - 1
        self.length = -(-capacity // self.num_envs) + self._history + window
        self.continues = False  # whether the next rollout starts with the newest row

        def frame(x: Any, depth: int) -> Any:
            return jax.ShapeDtypeStruct((1, 1, math.prod(x.shape[2:]) // depth), x.dtype)

        steps = example.steps._replace(obs=jax.tree.map(frame, example.steps.obs, depths))
        self._row = Row(steps, example.action, example.extras, np.zeros((1, 1), np.int16))
        self.columns: Row = self._row  # until `allocate`

    @property
    def nbytes(self) -> int:
        return _row_bytes(self._row) * self.length * self.num_envs

    @property
    def window_bytes(self) -> int:
        return _row_bytes(self._example[:3]) * (self.window + 1)

    def allocate(self) -> None:
        size = self.length, self.num_envs
        self.columns = jax.tree.map(lambda x: np.zeros(size + x.shape[2:], x.dtype), self._row)

    @property
    def starts(self) -> range:
        """The rows whose whole window is here, with every frame of its stacks."""
        overwritten = self.newest + 1 - self.length
        return range(
            overwritten + self._history if overwritten > 0 else 0, self.newest + 1 - self.window
        )

    def is_transition(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return ~self.columns.step.last[rows % self.length, envs]

    def cut(self) -> None:
        """The next rollout does not start where the last one ended."""
        self.continues = False

    def add(self, rollout: Trajectory, reset: np.ndarray) -> None:
        """`reset` [T, B] marks the moves that started a game, and so refilled the stacks."""
        columns, steps = self.columns, rollout.steps
        if not self.continues:
            # Episodes that a stop cut short end like those at a time limit.
            columns.step.last[self.newest % self.length] = True
            self.newest += 1
            columns.age[self.newest % self.length] = 0
            self.continues = True
        rows = (self.newest + np.arange(len(reset) + 1)) % self.length
        time = np.arange(1, len(reset) + 1)[:, None]
        born = np.maximum.accumulate(np.where(reset, time, -columns.age[rows[:1]]), axis=0)
        columns.age[rows[1:]] = np.minimum(time - born, self._history)

        frames = jax.tree.map(
            lambda x, depth: _newest_frames(x, depth, reset), steps.obs, self._depths
        )
        _put(columns.step, rows, steps._replace(obs=frames))
        _put((columns.action, columns.extras), rows[:-1], (rollout.action, rollout.extras))
        self.newest += len(reset)

    def gather(self, rows: np.ndarray, envs: np.ndarray, weight: Any) -> Trajectory:
        """The windows that start at [..., B] -> a trajectory of [..., window + 1, B]."""
        rows, envs = rows[..., None, :] + np.arange(self.window + 1)[:, None], envs[..., None, :]
        slots = self.slots(rows, envs)

        def take(column: np.ndarray, slots: np.ndarray) -> np.ndarray:
            return column.reshape(-1, *column.shape[2:]).take(slots, axis=0)

        def stacks(column: np.ndarray, depth: int, example: Any) -> np.ndarray:
            wanted = slots
            if depth > 1:
                back = np.minimum(np.arange(depth)[::-1], take(self.columns.age, slots)[..., None])
                wanted = self.slots(rows[..., None] - back, envs[..., None])
            return take(column, wanted).reshape(slots.shape + example.shape[2:])

        step, action, extras, _ = self.columns
        obs = jax.tree.map(stacks, step.obs, self._depths, self._example.steps.obs)
        steps = jax.tree.map(lambda x: take(x, slots), step._replace(obs=None))._replace(obs=obs)
        action, extras = jax.tree.map(lambda x: take(x, slots[..., :-1, :]), (action, extras))
        return Trajectory(steps, action, extras, None, weight)

    def slots(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        return rows % self.length * self.num_envs + envs

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and environments that now fill these slots."""
        places, envs = np.divmod(slots, self.num_envs)
        return self.newest - (self.newest - places) % self.length, envs


def _put(columns: PyTree, places: np.ndarray, values: PyTree) -> None:
    for column, value in zip(*map(jax.tree.leaves, (columns, values)), strict=True):
        column[places] = value


def _row_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape[2:]) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _newest_frames(obs: np.ndarray, depth: int, reset: np.ndarray) -> np.ndarray:
    """[T+1, B, ...] -> [T+1, B, frame], once it is certain that the rest can be rebuilt."""
    stacks = obs.reshape(*obs.shape[:2], depth, -1)
    if depth > 1:
        shifted = (stacks[1:, :, :-1] == stacks[:-1, :, 1:]).all(axis=(2, 3))
        fresh = stacks[1:][reset]
        require(
            (shifted | reset).all() and (fresh == fresh[:, -1:]).all(),
            "Replay keeps each frame once, but the wrapper changes the older frames of a stack. "
            "Stack them after it: --atari.frame-stack 1 --transform.frame-stack 4.",
        )
    return stacks[:, :, -1]

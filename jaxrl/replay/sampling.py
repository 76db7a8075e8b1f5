"""Which windows of the ring to learn from: any alike, or by priority (Schaul et al. 2016)."""

import json
from typing import NamedTuple

import numpy as np

from jaxrl.core import ReplayConfig
from jaxrl.replay.ring import Ring
from jaxrl.replay.sum_tree import SumTree

MINIMUM_ERROR = 1e-6  # so that every window can be drawn again


class Draw(NamedTuple):
    """Each field is [batches, batch size]."""

    rows: np.ndarray
    envs: np.ndarray
    weight: np.ndarray


def draw_uniformly(ring: Ring, shape: tuple[int, int], rng: np.random.Generator) -> Draw:
    rows, envs = np.zeros((2, *shape), np.int64)
    missing = np.ones(shape, bool)
    while count := np.count_nonzero(missing):
        rows[missing] = rng.integers(ring.starts.start, ring.starts.stop, count)
        envs[missing] = rng.integers(ring.num_envs, size=count)
        missing = ~ring.is_transition(rows, envs)
    return Draw(rows, envs, np.ones(shape, np.float32))


def generator_state(rng: np.random.Generator) -> np.ndarray:
    """As text, since its integers have 128 bits."""
    return np.array(json.dumps(rng.bit_generator.state))


def generator_at(state: np.ndarray) -> np.random.Generator:
    rng = np.random.default_rng()
    rng.bit_generator.state = json.loads(state.item())
    return rng


class Priorities:
    """A slot's weight is its error to the power alpha, or 0 where no window starts."""

    def __init__(self, ring: Ring, config: ReplayConfig) -> None:
        self._ring, self._config = ring, config
        self.tree = SumTree(ring.length * ring.num_envs)
        self.highest = 1.0  # of all weights so far. New windows get it

    def follow(self, before: range) -> None:
        """Catch up with the ring, whose `starts` were `before`."""
        ring, now = self._ring, self._ring.starts
        gone = np.arange(before.start, min(now.start, before.stop))
        new = np.arange(max(before.stop, now.start), now.stop)
        envs = np.arange(ring.num_envs)
        self.tree.set(ring.slots(gone[:, None], envs), 0.0)
        weights = self.highest * ring.is_transition(new[:, None], envs)
        self.tree.set(ring.slots(new[:, None], envs), weights)

    def draw(self, shape: tuple[int, int], rng: np.random.Generator, progress: float) -> Draw:
        """A batch takes one window from each of its equal shares of the total."""
        slots = self.tree.find((np.arange(shape[1]) + rng.random(shape)) / shape[1])
        weights = self.tree.weights[slots]
        beta = self._config.importance_exponent * (1 - progress) + progress
        importance = (weights.min(axis=1, keepdims=True) / weights) ** beta
        return Draw(*self._ring.locate(slots), importance.astype(np.float32))

    def update(self, rows: np.ndarray, envs: np.ndarray, errors: np.ndarray) -> None:
        """Windows that were overwritten since they were drawn are left alone."""
        here = rows >= self._ring.starts.start
        weights = (
            np.abs(errors[here], dtype=float) + MINIMUM_ERROR
        ) ** self._config.priority_exponent
        self.tree.set(self._ring.slots(rows[here], envs[here]), weights)
        self.highest = float(weights.max(initial=self.highest))

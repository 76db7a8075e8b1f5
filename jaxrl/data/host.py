"""Replay in the host's memory, as NumPy arrays that change in place."""

from typing import Any

import numpy as np

from jaxrl.data.buffer import Cursor, ReplayBuffer, ReplayState
from jaxrl.data.sum_tree import SumTree


class HostReplay(ReplayBuffer):
    """A buffer for what does not fit on the device, and for runs on several hosts."""

    xp = np

    def _put(self, column: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        column[places] = values
        return column

    def _repeat_one_frame(self, stacks: np.ndarray, where: np.ndarray) -> Any:
        fresh = stacks[where]
        return (fresh == fresh[:, -1:]).all()

    def _priorities(self, weights: np.ndarray, highest: float) -> tuple[SumTree, float]:
        slots = np.flatnonzero(weights)
        return SumTree(len(weights)).set(slots, weights[slots]), highest

    def _split(self, random: np.random.Generator) -> Any:
        return random, random

    def _fractions(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        return random.random(shape)

    def _sample_uniformly(
        self,
        state: ReplayState,
        cursor: Cursor,
        shape: tuple[int, int],
        random: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        rows, envs = np.zeros((2, *shape), np.int64)
        missing = np.ones(shape, bool)
        while count := np.count_nonzero(missing):
            rows[missing] = random.integers(cursor.first, cursor.stop, count)
            envs[missing] = random.integers(self.num_envs, size=count)
            missing = ~self.is_transition(state, rows, envs)
        return rows, envs

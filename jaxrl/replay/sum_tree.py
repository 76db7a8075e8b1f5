"""Weights that can be changed, and drawn from, in logarithmic time."""

import numpy as np


class SumTree:
    """Node 1 is the root, and node n is the sum of nodes 2n and 2n + 1."""

    def __init__(self, size: int) -> None:
        self._levels = max(size - 1, 1).bit_length()
        self._nodes = np.zeros(2 << self._levels)
        self.weights = self._nodes[1 << self._levels :][:size]  # change them through `set`

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[indices] = weights
        nodes = indices.ravel() + (1 << self._levels)
        for _ in range(self._levels):
            nodes >>= 1
            # Summed afresh, so that rounding errors cannot pile up.
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The indices at these fractions of the running sum. None has a weight of 0."""
        remaining, nodes = fractions * self.total, np.ones(fractions.shape, np.int64)
        for _ in range(self._levels):
            nodes <<= 1
            left = self._nodes[nodes]
            go_right = (remaining >= left) & (self._nodes[nodes + 1] > 0)
            remaining -= left * go_right
            nodes += go_right
        return nodes - (1 << self._levels)

"""Sum trees: weights that can be changed, and sampled in proportion to, in logarithmic time."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array

CHILDREN = 16  # of a node on a device, where each level costs a few dependent operations


class SumTree:
    """A binary tree on the host. Node 1 is the root, and node n sums nodes 2n and 2n + 1."""

    def __init__(self, size: int) -> None:
        self._levels = max(size - 1, 1).bit_length()
        self._nodes = np.zeros(2 << self._levels)
        self.weights = self._nodes[1 << self._levels :][:size]  # change them through `set`

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> Self:
        """Changes these weights in place, and returns the tree."""
        self.weights[indices] = weights
        nodes = indices.ravel() + (1 << self._levels)
        for _ in range(self._levels):
            nodes >>= 1
            # Summed afresh, so that rounding errors cannot pile up.
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]
        return self

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The indices at these fractions of the running sum. None has a weight of 0."""
        remaining, nodes = fractions * self._nodes[1], np.ones(fractions.shape, np.int64)
        for _ in range(self._levels):
            nodes <<= 1
            left = self._nodes[nodes]
            go_right = (remaining >= left) & (self._nodes[nodes + 1] > 0)
            remaining -= left * go_right
            nodes += go_right
        return nodes - (1 << self._levels)


class WideSumTree(NamedTuple):
    """A shallow tree on a device, with the same operations as pure functions."""

    levels: tuple[Any, ...]  # from the weights up; each is flat, and sums the one before

    @classmethod
    def of(cls, weights: np.ndarray) -> Self:
        """The tree of these weights, built on the host."""
        levels = [np.pad(weights.astype(np.float32), (0, -len(weights) % CHILDREN))]
        while len(levels[-1]) > CHILDREN:
            sums = _total(levels[-1].reshape(-1, CHILDREN))
            levels.append(np.pad(sums, (0, -len(sums) % CHILDREN)))
        return cls(tuple(levels))

    @property
    def weights(self) -> Array:
        """The leaves, followed by some zeros."""
        return jnp.asarray(self.levels[0])

    def set(self, indices: Array, weights: Array) -> "WideSumTree":
        """The tree with these weights changed."""
        nodes, levels = indices.ravel(), [self.weights.at[indices].set(weights)]
        for level in self.levels[1:]:
            nodes = nodes // CHILDREN
            sums = _total(levels[-1].reshape(-1, CHILDREN)[nodes])
            levels.append(jnp.asarray(level).at[nodes].set(sums))
        return WideSumTree(tuple(levels))

    def find(self, fractions: Array) -> Array:
        """The indices at these fractions of the running sum. None has a weight of 0."""
        remaining = fractions.ravel() * _total(self.levels[-1])
        nodes, order = jnp.zeros(fractions.size, jnp.int32), jnp.arange(CHILDREN)[None]
        for level in reversed(self.levels):
            children = jnp.asarray(level).reshape(-1, CHILDREN)[nodes]
            before = jnp.cumsum(children, axis=1) - children
            # The last child with any weight that starts at or before the point, whatever rounding.
            reached = (before <= remaining[:, None]) | (jnp.cumsum(children > 0, axis=1) == 1)
            child = jnp.max(order * (reached & (children > 0)), axis=1)
            remaining -= jnp.sum(before * (order == child[:, None]), axis=1)
            nodes = nodes * CHILDREN + child
        return nodes.reshape(fractions.shape)


def _total(x: Any) -> Any:
    """The sum over the last axis in a fixed order, so that a rebuilt tree has the same bits."""
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half:]
    return x[..., 0]

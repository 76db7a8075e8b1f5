"""The leading axis along which one process trains several seeds. A single seed has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import PyTree, Trajectory


@dataclass(frozen=True)
class SeedAxis:
    """Moves trees to and from the seeds' axis. In a pool, each seed's environments are adjacent."""

    size: int = 1

    def stack(self, trees: Sequence[PyTree]) -> PyTree:
        """One tree for each seed -> one tree with the seeds' axis first."""

        def stack(*leaves: Any) -> Any:
            return jnp.stack(leaves) if isinstance(leaves[0], jax.Array) else np.stack(leaves)

        return trees[0] if self.size == 1 else jax.tree.map(stack, *trees)

    def pick(self, tree: PyTree, index: int) -> PyTree:
        """The part of a tree that belongs to the seed at this index."""
        return tree if self.size == 1 else jax.tree.map(lambda x: x[index], tree)

    def map(self, function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        """Vectorises one seed's function over all seeds."""
        return function if self.size == 1 else jax.vmap(function, in_axes)

    def split(self, tree: PyTree, axis: int = 0) -> PyTree:
        """[..., seeds * B, ...] -> [seeds, ..., B, ...], for an `axis` of 0 or 1."""

        def split(x: Any) -> Any:
            shape = *x.shape[:axis], self.size, x.shape[axis] // self.size, *x.shape[axis + 1 :]
            return x.reshape(shape).swapaxes(0, axis)

        return tree if self.size == 1 else jax.tree.map(split, tree)

    def split_rollout(self, rollout: Trajectory) -> Trajectory:
        """`split` for a trajectory, whose fields have B at different places."""
        return rollout.along_envs(lambda axis, x: self.split(x, axis))

    def merge(self, tree: PyTree) -> PyTree:
        """[seeds, B, ...] -> [seeds * B, ...]"""

        def merge(x: Any) -> Any:
            return x.reshape(self.size * x.shape[1], *x.shape[2:])

        return tree if self.size == 1 else jax.tree.map(merge, tree)


ONE_SEED = SeedAxis()

"""Batches: trees of arrays that share their first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import PyTree


def take(batch: PyTree, index: Any) -> PyTree:
    """Indexes the first axis of every leaf."""
    return batch[index] if type(batch) is np.ndarray else jax.tree.map(lambda x: x[index], batch)


def concatenate(batches: Sequence[PyTree]) -> PyTree:
    """Joins batches along the first axis of every leaf."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def select(flag: Any, if_so: PyTree, otherwise: PyTree) -> PyTree:
    """Chooses between two trees, by one flag or by one for each row. The arrays may be traced."""

    def choose(x: Any, y: Any) -> Any:
        wide = flag.reshape(flag.shape + (1,) * (x.ndim - flag.ndim))
        return flag.__array_namespace__().where(wide, x, y)

    return jax.tree.map(choose, if_so, otherwise)

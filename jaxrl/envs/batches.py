"""Batches on the host: trees of NumPy arrays that share their first axis."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import PyTree


def take(batch: PyTree, index: Any) -> PyTree:
    """Indexes the first axis of every leaf."""
    return jax.tree.map(lambda x: x[index], batch)


def concatenate(batches: Sequence[PyTree]) -> PyTree:
    """Joins batches along the first axis of every leaf."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

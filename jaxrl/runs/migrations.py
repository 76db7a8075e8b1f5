"""Brings what earlier format versions stored into today's form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MOMENTS = {"mu", "nu"}  # the fields of optax's states that have the parameters' shape


def split_optimiser_vectors(stored: Mapping[str, Any], needed: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 kept each moment of a small network's optimiser as one vector, not leaf by leaf.

    Both map dotted paths to arrays. The vector's order is that of the leaves in `needed`.
    """
    arrays = dict(stored)
    for name, vector in stored.items():
        if name.rpartition(".")[2] in _MOMENTS and np.ndim(vector) == 1:
            leaves = {path: x for path, x in needed.items() if f"{path}.".startswith(f"{name}.")}
            ends = np.cumsum([0, *(leaf.size for leaf in leaves.values())])
            if leaves and ends[-1] == len(vector):
                for (path, leaf), part in zip(
                    leaves.items(), np.split(vector, ends[1:-1]), strict=True
                ):
                    arrays[path] = part.reshape(leaf.shape)
    return arrays

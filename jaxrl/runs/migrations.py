"""Converts what earlier format versions stored to the current format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.spaces import image_axes

_MOMENTS = {"mu", "nu"}  # the fields of optax's states that have the parameters' shape


def keep_tables_as_images(task: dict[str, Any], spec: Mapping[str, Any]) -> None:
    """Sets `tables_as_images` in a version 1 task that needs it to behave as before.

    Version 1 took each entry of a Dict for an image if it had the shape of one.
    """
    entries = [x for x in spec.get("obs", {}).values() if isinstance(x, dict)]
    images = [x for x in entries if image_axes(tuple(x.get("shape", ())))]
    if len(images) > 1 and isinstance(task.get("transform"), dict):
        task["transform"].setdefault("tables_as_images", True)


def split_optimiser_vectors(stored: Mapping[str, Any], needed: Mapping[str, Any]) -> dict[str, Any]:
    """Splits version 1's flat optimiser moments into one array for each parameter.

    Version 1 kept each moment of a small network's optimiser as one vector. Both arguments map
    dotted paths to arrays. The vector's order is that of the leaves in `needed`.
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

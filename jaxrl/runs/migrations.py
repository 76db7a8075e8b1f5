"""Converts what earlier format versions stored to the current format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.spaces import image_axes, is_under

_MOMENTS = {"mu", "nu"}  # the fields of optax's states that have the parameters' shape


def upgrade_task(task: dict[str, Any], spec: Mapping[str, Any]) -> None:
    """Sets the fields that a version 1 task needs to behave as it did."""
    entries = {key: x for key, x in spec.get("obs", {}).items() if isinstance(x, dict)}
    # It took each entry of a Dict for an image if it had the shape of one.
    images = [x for x in entries.values() if image_axes(tuple(x.get("shape", ())))]
    if len(images) > 1 and isinstance(task.get("transform"), dict):
        task["transform"].setdefault("tables_as_images", True)
    # It knew no masks, and its actor read everything.
    if "action_mask" in entries or task.get("backend") == "gymnasium":
        task.setdefault("action_masks", "off")
    if any(is_under(key, "privileged_state") for key in entries):
        task.setdefault("actor_keys", sorted(entries))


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

"""Action masks: where an environment has one, and its form for agents.

An agent's mask is flat: the choices of each discrete part of the action, one part after another.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from jaxrl.envs.nesting import entries, parts_of, value_at
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require

KEY, METHOD = "action_mask", "action_masks"
OFF = "or use --action-masks off"

Source: TypeAlias = Literal["obs", "info", "method"]


class Mask(NamedTuple):
    """Where an environment's action mask is found, and the shape that it has there."""

    source: Source
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{METHOD}()" if self.source == "method" else f'{self.source}["{KEY}"]'


def is_wanted(task: Task, space: Any) -> bool:
    """Whether to look for a mask: the task allows one, and the actions hold choices or integers."""
    if task.action_masks != "auto":
        return False
    if isinstance(space, spaces.Box):
        return space.low.dtype.kind in "iu"
    return any(not isinstance(x, spaces.Box) for x in entries(space, "action").values())


def source_of(observed: Any, info: Mapping[str, Any], has_method: bool) -> Source | None:
    """The first place that holds a mask, given the observation space and a reset's info."""
    if KEY in (parts_of(observed) or {}):
        return "obs"
    return "info" if info.get(KEY) is not None else "method" if has_method else None


def as_array(space: Any, given: Any, xp: Any = np) -> Any:
    """One environment's mask as one array. It may come as a tuple or a dict with each part's."""
    if isinstance(given, Mapping):
        discrete = (k for k, x in entries(space, "action").items() if not isinstance(x, spaces.Box))
        try:
            given = [value_at(given, place) for place in discrete]
        except LookupError as error:
            raise InputError(f"The action mask lacks the part {error}. Add it, {OFF}.") from None
    if isinstance(given, tuple | list) and not all(map(np.isscalar, given)):
        parts = [as_array(space, x, xp).ravel() for x in given if x is not None]
        return xp.concatenate(parts)
    return xp.asarray(() if given is None else given)


def is_joint(space: Any, sizes: tuple[int, ...], mask: Mask) -> bool:
    """Whether the mask has an entry for each combination of choices. Refuses one that fits none."""
    joint = len(sizes) > 1 and mask.shape == sizes and parts_of(space) is None
    rows = mask.shape == (len(sizes), max(sizes))
    require(
        not (joint and rows),
        f"The action mask in {mask} has shape {mask.shape}, which could be a row for each part of "
        "the action, or an entry for each pair of choices. Flatten it for the first, or make the "
        f"action one Discrete({math.prod(sizes)}) for the second.",
    )
    require(
        joint or math.prod(mask.shape) == sum(sizes),
        f"The action mask in {mask} has shape {mask.shape}, and {space} needs {sum(sizes)} entries"
        + f", or the shape {sizes}" * (len(sizes) > 1 and parts_of(space) is None)
        + f". Change it, {OFF}.",
    )
    return joint


def with_a_choice(mask: Any, sizes: tuple[int, ...]) -> Any:
    """Flat masks [B, choices], in which a part with no legal choice has all of them."""
    ends = np.cumsum(sizes)
    so_far = mask.cumsum(axis=1)
    last, first = np.repeat(ends - 1, sizes), np.repeat(ends - sizes, sizes)
    return mask | ((so_far[:, last] == so_far[:, first]) & ~mask[:, first])

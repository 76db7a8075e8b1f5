"""Action masks: where an environment has one, and its form for agents.

An agent's mask is flat: the choices of each discrete part of the action, one part after another.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from jaxrl.envs.convert.nesting import Place, choices, entries, parts_of, value_at
from jaxrl.envs.task import Task
from jaxrl.errors import InputError, require

KEY = "action_mask"
NAMES = frozenset({KEY, "action_masks", "legal_action_mask", "valid_action_mask"})
# An entry with one of these names is a mask only if it has a flag for each choice.
DOUBTFUL = "mask", "avail_actions", "legal_actions", "valid_actions"
METHODS = "action_masks", KEY, "valid_action_mask"
OFF = "or use --action-masks off"

Source: TypeAlias = Literal["obs", "info", "method"]


class Mask(NamedTuple):
    """Where an environment's action mask is found, and the shape that it has there."""

    source: Source
    shape: tuple[int, ...]
    place: Place = (KEY,)  # or the method's name

    def __str__(self) -> str:
        keys = "".join(f'["{key}"]' for key in self.place)
        return f"{self.place[0]}()" if self.source == "method" else self.source + keys

    def read(self, obs: Any, info: Any, call: Callable[[str], Any]) -> Any:
        """The mask as the environment gives it, or None if this step has none."""
        if self.source == "method":
            return call(self.place[0])
        with suppress(LookupError, TypeError):
            return value_at(obs if self.source == "obs" else info, self.place)
        return None


def is_wanted(task: Task, space: Any) -> bool:
    """Whether to look for a mask: the task allows one, and the actions hold choices or integers."""
    if task.action_masks != "auto":
        return False
    if isinstance(space, spaces.Box):
        return space.low.dtype.kind in "iu"
    return any(not isinstance(x, spaces.Box) for x in entries(space, "action").values())


def find(
    space: Any, obs: Any, info: Any, has_method: Callable[[str], bool], is_batch: bool = False
) -> Mask | None:
    """The first place that holds a mask after a reset, without its shape."""
    sources: dict[Source, Any] = {"obs": obs, "info": info}
    found = [(Mask(k, (), at), x) for k, tree in sources.items() for at, x in _entries(tree, ())]
    named = sorted((x for x, _ in found if x.place[-1] in NAMES), key=lambda x: x.place != (KEY,))
    named += [Mask("method", (), (name,)) for name in METHODS if has_method(name)]
    doubtful = ((mask, x) for mask, x in found if mask.place[-1] in DOUBTFUL)
    named += [x for x, value in doubtful if _is_flags(space, x, value[0] if is_batch else value)]
    if not named:
        return None
    if (mask := named[0]).place[-1] == "mask":  # it may as well mark padding
        beside = value_at(sources[mask.source], mask.place[:-1]).keys()
        require(
            mask.source == "obs" and beside & {"obs", "observation"},  # as Tianshou has it
            f"{mask} has an entry for each action. If it is their mask, name it {KEY}, {OFF}.",
        )
    return mask


def is_named_in(info: Mapping[str, Any]) -> bool:
    """Whether a step's info has a mask."""
    return not NAMES.isdisjoint(info) and any(info.get(name) is not None for name in NAMES)


def _entries(tree: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    parts = tree.items() if isinstance(tree, Mapping) else ()
    for key, x in enumerate(tree) if isinstance(tree, tuple) else parts:
        if x is not None:
            yield (*place, key), x
            yield from _entries(x, (*place, key))


def _is_flags(space: Any, mask: Mask, value: Any) -> bool:
    """Whether a value has a flag for each choice. A list of the legal actions' numbers has not."""
    discrete = (x for x in entries(space, "action").values() if not isinstance(x, spaces.Box))
    count = sum(choices(x)[1].sum() for x in discrete)
    with suppress(ValueError, TypeError):
        x = value if hasattr(value, "dtype") else np.asarray(value)
        if x.size == count and x.dtype.kind in "biuf":
            is_binary = not isinstance(x, np.ndarray) or np.isin(x, (0, 1)).all()
            is_numbers = x.dtype.itemsize > 1 and mask.place[-1] != "mask"
            # Of two actions, [0, 1] may be either.
            return bool(is_binary and not (is_numbers and (count == 2 or "avail" not in str(mask))))
    return False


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
    """Allows every choice of a part that has no legal one, in flat masks [B, choices]."""
    ends = np.cumsum(sizes)
    so_far = mask.cumsum(axis=1)
    last, first = np.repeat(ends - 1, sizes), np.repeat(ends - sizes, sizes)
    return mask | ((so_far[:, last] == so_far[:, first]) & ~mask[:, first])

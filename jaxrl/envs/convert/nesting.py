"""Flattens Gymnasium's Dict and Tuple spaces to entries with paths, and nests values again."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from jaxrl.errors import InputError
from jaxrl.spaces.shapes import is_under

Place: TypeAlias = tuple[Any, ...]  # the keys and indices that lead to an entry

ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def parts_of(space: Any) -> dict[Any, Any] | None:
    """The spaces in a Dict or a Tuple by their keys or indices, or None for another space."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def entries(space: Any, kind: str, place: Place = ()) -> dict[Place, Any]:
    """The spaces of arrays inside an observation or action space, without the empty ones."""
    if (parts := parts_of(space)) is not None:
        nested = [entries(part, kind, (*place, key)) for key, part in parts.items()]
        return {keys: entry for found in nested for keys, entry in found.items()}
    if isinstance(space, ARRAYS):
        return {} if 0 in (space.shape or ()) else {place: space}
    where = f" (at {joined(place)})" if place else ""
    raise InputError(
        f"The {kind} space {type(space).__name__}{where} is not supported; Box, Discrete, "
        "MultiDiscrete, MultiBinary, Dict and Tuple are."
        + " Name the entries to train on with --actor-keys."
        * bool(place and kind == "observation")
    )


def arrays_only(space: Any, kept: Sequence[str] = (), place: Place = ()) -> Any:
    """Empties each entry of a space that is not an array, unless it is under a `kept` key."""
    if (parts := parts_of(space)) is None:
        is_kept = any(is_under(joined(place), key) for key in kept)
        return space if is_kept or isinstance(space, ARRAYS) else spaces.Dict()
    own = [(key, arrays_only(part, kept, (*place, key))) for key, part in parts.items()]
    return spaces.Tuple(x for _, x in own) if isinstance(space, spaces.Tuple) else spaces.Dict(own)


def joined(place: Place) -> str:
    """An entry's key in a flat dict."""
    return "/".join(map(str, place))


def value_at(value: Any, place: Place) -> Any:
    """One entry of a nested value."""
    for key in place:
        value = value[key]
    return value


def nested(space: Any, values: Mapping[Place, Any], place: Place = ()) -> Any:
    """Puts the values of a space's `entries` into its dicts and tuples."""
    if (parts := parts_of(space)) is None:
        return values[place] if place in values else np.zeros(space.shape, space.dtype)
    filled = {key: nested(part, values, (*place, key)) for key, part in parts.items()}
    return tuple(filled.values()) if isinstance(space, spaces.Tuple) else filled


def choices(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each element of a discrete space, flat."""
    first: Any
    count: Any
    if isinstance(space, spaces.MultiBinary):
        first, count = np.zeros(space.shape), np.full(space.shape, 2)
    elif isinstance(space, spaces.Box):  # of integers
        first, count = space.low, space.high.astype(np.int64) - space.low + 1
    else:
        first, count = space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(first).astype(np.int32), np.ravel(count).astype(np.int32)

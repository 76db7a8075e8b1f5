"""Converts an environment's observations to the plain arrays that agents get."""

import reprlib
import textwrap
from collections.abc import Collection, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from jaxrl.core import Box, Discrete, MultiDiscrete, PyTree, Space
from jaxrl.envs.convert.nesting import (
    Place,
    arrays_only,
    choices,
    entries,
    joined,
    parts_of,
    value_at,
)
from jaxrl.errors import InputError


class Observations:
    """Converts an environment's observations to the arrays that agents get.

    Agents get at most 32 bits an element, discrete values from 0, and dicts and tuples as one
    flat dict.
    """

    def __init__(self, space: spaces.Space[Any], read: Sequence[str] = ()) -> None:
        """If the entries to be `read` are named, any other that is no array is left out."""
        self.native = space = arrays_only(space, read) if read and parts_of(space) else space
        self._entries = {place: _Entry(x) for place, x in entries(space, "observation").items()}
        self._keys = {place: joined(place) for place in self._entries}
        self.space: Space | dict[str, Space] = self._gather(
            {place: entry.space for place, entry in self._entries.items()}
        )

    def convert(self, obs: PyTree, needed: Collection[str] | None = None) -> PyTree:
        """Converts NumPy arrays or traced ones, of one environment or of a batch.

        Entries that are not `needed` may be missing.
        """
        converted = {}
        for place, entry in self._entries.items():
            with nullcontext() if not needed or joined(place) in needed else suppress(LookupError):
                x = value_at(obs, place)
                converted[place] = entry.convert(x if hasattr(x, "astype") else np.asarray(x))
        return self._gather(converted)

    def as_native(self, key: str, x: Any) -> Any:
        """Undoes `convert` for a batch of one entry."""
        [entry] = (entry for place, entry in self._entries.items() if joined(place) == key)
        x = x.reshape(len(x), *entry.native.shape)
        x = x + choices(entry.native)[0].reshape(1, *x.shape[1:]) if entry.space.sizes else x
        dtype = entry.native.dtype
        return x.astype(
            dtype if isinstance(x, np.ndarray) else jax.dtypes.canonicalize_dtype(dtype)
        )

    def checked(self, obs: Any, owner: str, xp: Any = np) -> PyTree:
        """Converts one observation from a user's code, and refuses it unless it is as declared.

        With `jax.numpy` as `xp` it may be traced, and then only its shape and type are checked.
        """
        converted = {}
        for place, entry in self._entries.items():
            x = obs
            try:
                for key in place:
                    x = x[key]
                converted[place] = entry.checked(x, xp)
            except (LookupError, TypeError, ValueError):
                where = f" at {joined(place)}" if place else ""
                declared = textwrap.shorten(str(entry.native), 200)
                raise InputError(
                    f"{owner} declares observations of {declared}{where}, and gave "
                    f"{_described(x)}. Change its observation_space, or what it returns."
                ) from None
        return self._gather(converted)

    def _gather(self, by_place: dict[Place, Any]) -> Any:
        return by_place[()] if () in by_place else {self._keys[k]: x for k, x in by_place.items()}


class _Entry:
    """One array of an observation."""

    def __init__(self, native: Any) -> None:
        self.native, self.space = native, _agent_space(native)
        # The types whose values need no check, beginning with the agent's.
        safe = {"float32": ["float32", "float64"], "uint8": ["uint8"]}.get(self.space.dtype, [])
        self._safe = [*map(np.dtype, safe)]
        if self.space.sizes:
            self._first, self._counts = (x.reshape(native.shape) for x in choices(native))

    def checked(self, x: Any, xp: Any) -> Any:
        """Converts a value that is as declared. The usual ones take the quick ways."""
        native: Any = self.native
        if xp is np and type(x) is np.ndarray and x.dtype in self._safe and x.shape == native.shape:
            return x.astype(self._safe[0])
        is_whole = xp is np and isinstance(x, (int, np.integer))
        if is_whole and isinstance(self.space, Discrete) and 0 <= int(x) - native.start < native.n:
            return np.int32(int(x) - native.start)
        return self.convert(self._as_declared(xp.asarray(x)))

    def convert(self, x: Any) -> Any:
        is_float = isinstance(x, jax.core.Tracer) and x.dtype == np.float32
        # A picture that is traced as floats stays so, or its gradient would be 0.
        x = x if is_float and self.space.dtype == "uint8" else x.astype(self.space.dtype)
        if not self.space.sizes:
            return x
        batch = x.shape[: x.ndim - self._first.ndim]
        x = x - self._first.reshape((1,) * len(batch) + self._first.shape)
        return x.reshape(batch + self.space.shape)

    def _as_declared(self, x: Any) -> Any:
        """Returns `x` in the declared shape, or raises ValueError. A Box's bounds are ignored."""
        shape, dtype = self.native.shape, self.space.dtype
        if x.dtype.kind not in "biuf":
            raise ValueError
        if x.shape != shape:
            if x.squeeze().shape != tuple(size for size in shape if size != 1):
                raise ValueError
            x = x.reshape(shape)
        if not isinstance(x, np.ndarray):
            if dtype != "float32" and x.dtype.kind == "f":
                raise ValueError
        elif self.space.sizes:
            index = x.astype(float) - self._first
            if not ((index >= 0) & (index < self._counts) & (index == np.floor(index))).all():
                raise ValueError
        elif dtype == "uint8" and x.dtype != np.uint8:
            scaled = x.max() < 2 and (x % 1).any()  # to about [0, 1], of which bytes keep nothing
            if scaled or not 0 <= x.min() <= x.max() <= 255:
                raise ValueError
        return x


def _described(x: Any) -> str:
    if isinstance(x, jax.Array):
        return f"{x.dtype} of shape {x.shape}"
    if isinstance(x, np.ndarray) and x.size > 1 and x.dtype.kind in "biuf":
        return f"{x.dtype} of shape {x.shape}, from {x.min():g} to {x.max():g}"
    return f"the keys {list(x)}" if isinstance(x, dict) else reprlib.repr(x)


def _agent_space(space: Any) -> Space:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return MultiDiscrete(tuple(choices(space)[1].tolist()))
    return Box(tuple(map(int, space.shape)), "uint8" if space.dtype == np.uint8 else "float32")

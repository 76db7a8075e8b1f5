"""Converts between an agent's actions and an environment's.

An action has three forms. The agent's is an array of `Actions.space`. The legal one, which pools
take and logs hold, is one array in the environment's units. The native one differs from that only
for a Dict or a Tuple, whose legal array is flat: its discrete parts, and then its Boxes.
"""

import math
import reprlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxrl.core import Array, Box, Discrete, Hybrid, MultiDiscrete, Space
from jaxrl.envs.convert import masks
from jaxrl.envs.convert.masks import Mask
from jaxrl.envs.convert.nesting import choices, entries, nested, parts_of, value_at
from jaxrl.errors import InputError, require
from jaxrl.spaces.choices import by_part
from jaxrl.spaces.kinds import in_range, split

UNBOUNDED = 1e30  # simulators write "no bound" as infinity or as their largest float


class Actions:
    """Makes any agent output legal. EnvPool crashes or hangs on an action that is not."""

    def __init__(self, space: spaces.Space[Any], mask: Mask | None = None) -> None:
        self.native, self.mask, found = space, mask, entries(space, "action")
        require(found, f"The action space {space} is empty.")
        # A mask shows that a Box of integers holds choices.
        is_discrete = bool(mask) and isinstance(space, spaces.Box)
        boxes = {k: x for k, x in found.items() if isinstance(x, spaces.Box) and not is_discrete}
        discrete = {k: x for k, x in found.items() if k not in boxes}
        self._entries = discrete | boxes
        self._first, counts = _joined(map(choices, discrete.values()), np.int32)
        self._counts: tuple[int, ...] = tuple(counts[0].tolist())
        self._low, self._high = _joined(map(_inner_bounds, boxes.values()), np.float32)
        self._whole = np.array(
            [x.low.dtype.kind != "f" for x in boxes.values() for _ in x.low.flat]
        )
        sizes, count = self._counts, self._low.size
        self.shape = (len(sizes) + count,) if parts_of(space) else space.shape or ()  # when legal
        self.dtype = np.dtype(np.float32 if count else np.int32)
        # With a mask over combinations, the agent picks one of those.
        self._joint = bool(mask and masks.is_joint(space, sizes, mask))
        self.space = _agent_space((math.prod(sizes),) if self._joint else sizes, count)

    @property
    def bounded(self) -> bool:
        """Whether every continuous dimension has finite bounds."""
        return bool(self._has_bounds.all())

    @property
    def bounds(self) -> list[tuple[float, float]]:
        """The least and the greatest value of each element of a legal action, to six digits."""
        low, high = (
            np.hstack(x)[0].tolist()
            for x in ((self._first, self._low), (self._first + self._counts - 1, self._high))
        )
        return [(float(f"{x:.6g}"), float(f"{y:.6g}")) for x, y in zip(low, high, strict=True)]

    def within(self, low: tuple[float, ...], high: tuple[float, ...]) -> "Actions":
        """Returns these actions with tighter bounds, which [-1, 1] then spans."""
        native = self.native
        if not (low or high):
            return self
        if not isinstance(native, spaces.Box) or self.mask:
            raise InputError(
                "--transform.action-low and action-high need continuous actions, as one Box."
            )
        require(
            {len(low), len(high)} <= {0, 1, native.low.size},
            f"--transform.action-low and action-high take one value, or {native.low.size}.",
        )
        lower, upper = (
            np.resize(np.array(asked, native.dtype), native.shape) if asked else bound
            for asked, bound in ((low, native.low), (high, native.high))
        )
        require(
            np.all((native.low <= lower) & (lower <= upper) & (upper <= native.high)),
            f"--transform.action-low and action-high must be in order, and within the "
            f"environment's bounds of {native.low.tolist()} to {native.high.tolist()}.",
        )
        dtype: Any = native.low.dtype.type
        return Actions(spaces.Box(lower, upper, dtype=dtype))

    def legalise(self, action: Array, mask: Array | None = None) -> Array:
        """Maps a batch of an agent's actions to the environment's range and shape.

        A choice that the mask forbids, as by an agent that reads none, becomes the first legal one.
        """
        index, values = split(self.space, jnp.nan_to_num(action))
        sizes, parts = self.space.sizes, []
        if sizes:
            index = jnp.clip(index, 0, np.array([sizes], np.int32) - 1).astype(jnp.int32)
            if mask is not None:
                rows = by_part(mask.astype(jnp.float32), sizes)
                allowed = jnp.take_along_axis(rows, index[..., None], axis=-1)[..., 0] > 0
                index = jnp.where(allowed, index, rows.argmax(-1))
            if self._joint:
                index = jnp.hstack(jnp.unravel_index(index, self._counts))
            parts.append(index + self._first)
        if self.space.continuous:
            middle, radius = self._scale
            values = middle + radius * values
            if self._whole.any():
                values = jnp.where(self._whole[None], jnp.round(values), values)
            parts.append(jnp.clip(values, self._low, self._high))
        return jnp.hstack(parts).reshape(len(action), *self.shape)

    def choices(self, legal: Any) -> Any:
        """The agent's discrete parts [B, parts] of legal actions, as NumPy or traced arrays."""
        flat = legal.reshape(len(legal), math.prod(self.shape))
        index = flat[:, : self._first.size].astype(np.int32) - self._first
        if not self._joint:
            return index
        strides = self.space.size // np.cumprod([self._counts], axis=1)
        return (index * strides).sum(axis=1, keepdims=True)

    def as_agent(self, legal: np.ndarray) -> np.ndarray:
        """Undoes `legalise`."""
        (middle, radius), values = self._scale, legal.reshape(len(legal), -1)[:, self._first.size :]
        scaled = (values - middle) / np.where(radius > 0, radius, 1)
        action = legal.__array_namespace__().hstack([self.choices(legal), scaled])
        return action.reshape(len(legal), *self.space.shape).astype(self.space.dtype)

    def as_native(self, legal: Any) -> Any:
        """A legal action, or a batch, in the environment's own dicts, tuples and types."""
        batch, start, values = legal.shape[: legal.ndim - len(self.shape)], 0, {}
        for place, entry in self._entries.items():
            stop = start + math.prod(entry.shape)
            x = legal[..., start:stop].reshape(batch + entry.shape) if place else legal
            traced = isinstance(x, jax.Array)
            x = (
                x.astype(jax.dtypes.canonicalize_dtype(entry.dtype))
                if traced
                else np.array(x, entry.dtype)
            )
            # Gymnasium's own Discrete values are scalars, which can be a dict's keys.
            values[place], start = x[()] if isinstance(entry, spaces.Discrete) else x, stop
        return nested(self.native, values)

    def each_native(self, legal: np.ndarray) -> Iterable[Any]:
        """`as_native` for each action of a batch."""
        entry = self._entries.get(())
        if entry is not None and (
            entry.shape or isinstance(entry, spaces.Discrete)
        ):  # its rows are as needed
            return np.array(legal, entry.dtype)
        return map(self.as_native, legal)

    def from_native(self, action: Any, *batch: int, xp: Any = np) -> Any:
        """Undoes `as_native`."""
        parts = [
            xp.asarray(value_at(action, place)).reshape(*batch, math.prod(entry.shape))
            for place, entry in self._entries.items()
        ]
        return xp.concatenate(parts, axis=-1).reshape(batch + self.shape)

    def first_allowed(self, mask: np.ndarray) -> np.ndarray:
        """`idle` with the first choices that each of a batch of masks allows."""
        parts = np.split(mask, np.cumsum(self.space.sizes)[:-1], axis=1)
        index = np.stack([part.argmax(axis=1) for part in parts], axis=1)
        if self._joint:
            index = np.hstack(np.unravel_index(index, self._counts))
        flat = np.tile(self.idle.ravel(), (len(mask), 1))
        flat[:, : self._first.size] = index + self._first
        return flat.reshape(len(mask), *self.shape)

    @cached_property
    def idle(self) -> np.ndarray:
        """The first choice of each discrete part, and the middle of the bounds."""
        return np.asarray(self.legalise(jnp.zeros((1, *self.space.shape))))[0]

    def checked(self, action: Any) -> np.ndarray:
        """Checks one native action from a user's function, and clips it to any bounds."""
        problem = f"The policy returned {action!r}, which is not an action of {self.native}."
        try:
            x = self.from_native(action).reshape(1, -1)
        except (LookupError, TypeError, ValueError):
            raise InputError(problem) from None
        require(x.dtype.kind in "biuf" and np.isfinite(x).all(), problem)
        index, values = np.split(x.astype(float), [self._first.size], axis=1)
        require(in_range(MultiDiscrete(self._counts), index - self._first), problem)
        legal = np.hstack([index, np.clip(values, self._low, self._high)])
        return legal.reshape(self.shape).astype(self.dtype)

    def flat_masks(self, given: Any) -> Any:
        """Checks a batch of the environment's masks [B, ...], and makes it flat and boolean."""
        assert self.mask
        # Neither a list of the legal actions, nor a bias of 0 or -inf for the logits.
        is_other = (
            isinstance(given, np.ndarray)
            and given.size
            and given.dtype.kind in "if"
            and (given.min() < 0 or given.max() > 1)
        )
        if (
            is_other
            or given.dtype.kind not in "biuf"
            or math.prod(given.shape[1:]) != sum(self.space.sizes)
        ):
            raise InputError(
                f"The action mask in {self.mask} must be booleans of shape {self.mask.shape} at "
                f"every step, and was {reprlib.repr(given[0])}. Mend it, {masks.OFF}."
            )
        return given.reshape(len(given), sum(self.space.sizes)) != 0

    def read_masks(self, given: Any) -> Any:
        """A batch of the environment's masks in the agent's form, which always leaves a choice."""
        return masks.with_a_choice(self.flat_masks(given), self.space.sizes)

    def allows(self, mask: Any, legal: Any) -> Any:
        """Whether each environment's mask, in the agent's form, allows its legal action. [B]."""
        xp, sizes = mask.__array_namespace__(), self.space.sizes
        places = self.choices(legal) + (np.cumsum(sizes) - sizes)[None]
        return xp.take_along_axis(mask, places, axis=1).all(axis=1)

    @property
    def _has_bounds(self) -> np.ndarray:
        return (self._low > -UNBOUNDED) & (self._high < UNBOUNDED)

    @property
    def _scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle and the radius. A dimension without two bounds is not scaled."""
        low, high, known = self._low / 2, self._high / 2, self._has_bounds
        return np.where(known, low + high, 0), np.where(known, high - low, 1)


def _agent_space(sizes: tuple[int, ...], continuous: int) -> Space:
    if continuous:
        return Hybrid(sizes, continuous) if sizes else Box((continuous,))
    return Discrete(*sizes) if len(sizes) == 1 else MultiDiscrete(sizes)


def _joined(pairs: Iterable[tuple[np.ndarray, np.ndarray]], dtype: type) -> np.ndarray:
    """Joins the entries' first arrays, and their second ones, as [2, 1, n]."""
    return np.hstack([np.zeros((2, 0)), *map(np.stack, pairs)]).astype(dtype)[:, None]


def _inner_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Flat float32 bounds that lie within the space's own, which may be float64."""
    exact_low, exact_high = (
        np.clip(bound.astype(np.float64), -UNBOUNDED, UNBOUNDED).ravel()
        for bound in (space.low, space.high)
    )
    # C++'s numeric_limits::min() is no bound. VizDoom has it, and reads all but 0 as a key held.
    exact_low = np.where(np.abs(exact_low) < np.finfo(np.float32).tiny, 0, exact_low)
    low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    low = np.where((low < exact_low) & (low > -UNBOUNDED), np.nextafter(low, high), low)
    high = np.where((high > exact_high) & (high < UNBOUNDED), np.nextafter(high, low), high)
    return low, high

"""Between an environment's Gymnasium spaces and the plain arrays that agents use."""

import reprlib
import textwrap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxrl.core import Array, Box, Discrete, PyTree, Space
from jaxrl.errors import InputError, require

UNBOUNDED = 1e30  # simulators write "no bound" as infinity or as their largest float


class Observations:
    """Converts an environment's observations to the arrays that agents get.

    Agents get at most 32 bits an element, discrete values from 0, and dicts made flat.
    """

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._entries = _entries(space, ())
        self.space: Space | dict[str, Space] = self._gather(
            {path: _agent_space(entry) for path, entry in self._entries.items()}
        )

    def convert(self, obs: PyTree) -> PyTree:
        """Converts NumPy arrays or traced ones, of one environment or of a batch."""
        converted = {}
        for path, entry in self._entries.items():
            x = obs
            for key in path:
                x = x[key]
            x = (x if hasattr(x, "astype") else np.asarray(x)).astype(_agent_dtype(entry))
            converted[path] = x - int(entry.start) if isinstance(entry, spaces.Discrete) else x
        return self._gather(converted)

    def checked(self, obs: Any, owner: str, xp: Any = np) -> PyTree:
        """Converts one observation from a user's code, and refuses it unless it is as declared.

        With `jax.numpy` as `xp` it may be traced, and then only its shape and type are checked.
        """
        converted = {}
        for path, entry in self._entries.items():
            x = obs
            try:
                for key in path:
                    x = x[key]
                converted[path] = _as_declared(xp.asarray(x), entry)
            except (LookupError, TypeError, ValueError):
                where = f" at {'/'.join(map(str, path))}" if path else ""
                raise InputError(
                    f"{owner} declares observations of {textwrap.shorten(str(entry), 200)}{where}, "
                    f"and gave {_described(x)}. Change its observation_space, or what it returns."
                ) from None
        return self._gather(converted)

    @staticmethod
    def _gather(by_path: dict[tuple[str, ...], Any]) -> Any:
        if () in by_path:
            return by_path[()]
        return {"/".join(map(str, path)): value for path, value in by_path.items()}


def _entries(space: Any, path: tuple[str, ...]) -> dict[tuple[str, ...], Any]:
    """The Box and Discrete spaces inside `space` by their keys, without the empty ones."""
    if isinstance(space, spaces.Dict):
        nested = [_entries(entry, (*path, key)) for key, entry in space.spaces.items()]
        return {keys: entry for entries in nested for keys, entry in entries.items()}
    if isinstance(space, spaces.Box | spaces.Discrete):
        return {} if 0 in (space.shape or ()) else {path: space}
    where = f" (at {'/'.join(map(str, path))})" if path else ""
    raise InputError(
        f"The observation space {type(space).__name__}{where} is not supported; Box, Discrete "
        "and Dict are."
    )


def _as_declared(x: Any, space: Any) -> np.ndarray:
    """Raises ValueError unless `x` plainly is a value of the space. A Box's bounds do not count."""
    if x.dtype.kind not in "biuf":
        raise ValueError
    if x.shape != space.shape:
        if x.squeeze().shape != tuple(size for size in space.shape if size != 1):
            raise ValueError
        x = x.reshape(space.shape)
    if not isinstance(x, np.ndarray):
        if _agent_dtype(space) != "float32" and x.dtype.kind == "f":
            raise ValueError
        start = int(space.start) if isinstance(space, spaces.Discrete) else 0
        return x.astype(_agent_dtype(space)) - start
    if isinstance(space, spaces.Discrete):
        index = x.item() - int(space.start)
        if not (0 <= index < space.n and index == int(index)):
            raise ValueError
        return np.asarray(index, np.int32)
    if space.dtype == np.uint8 and x.dtype != np.uint8:
        scaled = x.max() < 2 and (x % 1).any()  # to about [0, 1], of which bytes keep nothing
        if scaled or not 0 <= x.min() <= x.max() <= 255:
            raise ValueError
    return x.astype(_agent_dtype(space))


def _described(x: Any) -> str:
    if isinstance(x, jax.Array):
        return f"{x.dtype} of shape {x.shape}"
    if isinstance(x, np.ndarray) and x.size > 1 and x.dtype.kind in "biuf":
        return f"{x.dtype} of shape {x.shape}, from {x.min():g} to {x.max():g}"
    return f"the keys {list(x)}" if isinstance(x, dict) else reprlib.repr(x)


def _agent_dtype(space: Any) -> str:
    if isinstance(space, spaces.Discrete):
        return "int32"
    return "uint8" if space.dtype == np.uint8 else "float32"


def _agent_space(space: Any) -> Space:
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n))
    return Box(tuple(map(int, space.shape)), _agent_dtype(space))


class Actions:
    """Makes any agent output legal. EnvPool crashes or hangs on an action that is not."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        if not isinstance(space, spaces.Box | spaces.Discrete):
            raise InputError(
                f"The action space {type(space).__name__} is not supported; Box and Discrete are."
            )
        self.native = space
        self.dtype = np.dtype(space.dtype)
        self.first = int(space.start) if isinstance(space, spaces.Discrete) else 0
        self.space: Space = (
            Box((space.low.size,)) if isinstance(space, spaces.Box) else Discrete(int(space.n))
        )

    @property
    def bounded(self) -> bool:
        """Whether the actions are discrete, or have finite bounds in every dimension."""
        native = self.native
        return (
            isinstance(native, spaces.Discrete) or np.abs(_inner_bounds(native)).max() < UNBOUNDED
        )

    def within(self, low: tuple[float, ...], high: tuple[float, ...]) -> "Actions":
        """Returns these actions with tighter bounds, which [-1, 1] then spans."""
        native = self.native
        if not (low or high):
            return self
        if not isinstance(native, spaces.Box):
            raise InputError("--transform.action-low and action-high need continuous actions.")
        require(
            {len(low), len(high)} <= {0, 1, native.low.size},
            f"--transform.action-low and action-high take one value, or {native.low.size}.",
        )
        lower, upper = (
            np.resize(np.array(asked, self.dtype), native.shape) if asked else bound
            for asked, bound in ((low, native.low), (high, native.high))
        )
        require(
            np.all((native.low <= lower) & (lower <= upper) & (upper <= native.high)),
            f"--transform.action-low and action-high must be in order, and within the "
            f"environment's bounds of {native.low.tolist()} to {native.high.tolist()}.",
        )
        dtype: Any = self.dtype.type
        return Actions(spaces.Box(lower, upper, dtype=dtype))

    def legalise(self, action: Array) -> Array:
        """Maps [B] indices or [B, size] values in [-1, 1] to the environment's range and shape."""
        native, action = self.native, jnp.nan_to_num(action)
        if isinstance(native, spaces.Discrete):
            index = jnp.clip(action, 0, int(native.n) - 1).astype(jnp.int32)
            return index.reshape(len(action)) + self.first
        low, high = _inner_bounds(native)
        middle, radius = _scale(native)
        action = middle + radius * action.reshape(len(action), *native.shape)
        if not np.issubdtype(self.dtype, np.floating):
            action = jnp.round(action)
        return jnp.clip(action, low, high)

    def as_agent(self, legal: np.ndarray) -> np.ndarray:
        """Undoes `legalise`."""
        if isinstance(self.native, spaces.Discrete):
            return (legal - self.first).astype(np.int32)
        middle, radius = _scale(self.native)
        action = (legal - middle) / np.where(radius > 0, radius, 1)
        return action.reshape(len(legal), -1).astype(np.float32)

    @property
    def idle(self) -> np.ndarray:
        """The first action, or the middle of the bounds."""
        shape = (1,) if isinstance(self.space, Discrete) else (1, self.space.size)
        return np.asarray(self.legalise(jnp.zeros(shape)))[0]

    def checked(self, action: Any) -> np.ndarray:
        """Checks one action from a user's function, and clips a continuous one to its bounds."""
        native, x = self.native, np.asarray(action)
        is_box = isinstance(native, spaces.Box)
        require(
            x.dtype.kind in "biuf"
            and x.size == (self.space.size if is_box else 1)
            and np.isfinite(x).all()
            and (is_box or x.item() in range(self.first, self.first + self.space.size)),
            f"The policy returned {action!r}, which is not an action of {native}.",
        )
        if not isinstance(native, spaces.Box):
            return x.astype(np.int32).reshape(())
        return np.clip(x.reshape(1, *native.shape).astype(np.float32), *_inner_bounds(native))[0]


def _scale(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the radius. A dimension without two bounds is not scaled."""
    low, high = _inner_bounds(space)
    bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
    return np.where(bounded, low / 2 + high / 2, 0), np.where(bounded, high / 2 - low / 2, 1)


def _inner_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """float32 bounds [1, ...] that lie within the space's own, which may be float64."""
    exact_low, exact_high = (
        np.clip(bound.astype(np.float64), -UNBOUNDED, UNBOUNDED)[None]
        for bound in (space.low, space.high)
    )
    # C++'s numeric_limits::min() is no bound. VizDoom has it, and reads all but 0 as a key held.
    exact_low = np.where(np.abs(exact_low) < np.finfo(np.float32).tiny, 0, exact_low)
    low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    low = np.where((low < exact_low) & (low > -UNBOUNDED), np.nextafter(low, high), low)
    high = np.where((high > exact_high) & (high < UNBOUNDED), np.nextafter(high, low), high)
    return low, high

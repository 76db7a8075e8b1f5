"""The spaces that agents see. A value is one array: its discrete parts, then its continuous ones.

Each space has the `sizes` of its discrete parts, the number of `continuous` ones, and the `shape`
and `dtype` of a value. `size` is the width of a network's layer for it: `sum(sizes) + continuous`.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Discrete:
    """A space of the integers 0 to size - 1."""

    size: int

    continuous: ClassVar[int] = 0
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[str] = "int32"

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of its one discrete part."""
        return (self.size,)

    def to_floats(self, x: jax.Array) -> jax.Array:
        """One-hot vectors."""
        return jax.nn.one_hot(x, self.size)


@dataclass(frozen=True)
class Box:
    """A space of arrays. As an action it is flat, and [-1, 1] spans the environment's bounds."""

    shape: tuple[int, ...]
    dtype: str = "float32"

    sizes: ClassVar[tuple[int, ...]] = ()

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def continuous(self) -> int:
        """The number of elements."""
        return self.size

    @property
    def scale(self) -> float:
        """The factor that `to_floats` multiplies by."""
        return 1 / 255 if self.dtype == "uint8" else 1.0

    def to_floats(self, x: jax.Array) -> jax.Array:
        """The same values, with bytes scaled to [0, 1]."""
        return x.astype(jnp.float32) * self.scale


@dataclass(frozen=True)
class MultiDiscrete:
    """A space of vectors whose entry i is an integer from 0 to sizes[i] - 1."""

    sizes: tuple[int, ...]

    continuous: ClassVar[int] = 0
    dtype: ClassVar[str] = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        """One entry for each part."""
        return (len(self.sizes),)

    @property
    def size(self) -> int:
        """The number of choices, over all parts."""
        return sum(self.sizes)

    def to_floats(self, x: jax.Array) -> jax.Array:
        """The parts' one-hot vectors, one after another."""
        chosen = x[..., np.repeat(np.arange(len(self.sizes)), self.sizes)]
        choices = np.concatenate([np.arange(size) for size in self.sizes])
        return (chosen == jnp.broadcast_to(choices, chosen.shape)).astype(jnp.float32)


@dataclass(frozen=True)
class Hybrid:
    """A space of actions that are float vectors: whole numbers first, then values in [-1, 1]."""

    sizes: tuple[int, ...]
    continuous: int

    dtype: ClassVar[str] = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        """One entry for each part."""
        return (len(self.sizes) + self.continuous,)

    @property
    def size(self) -> int:
        """The number of choices and of continuous values."""
        return sum(self.sizes) + self.continuous

    def to_floats(self, x: jax.Array) -> jax.Array:
        """The discrete parts' one-hot vectors, and then the continuous values."""
        values = x[..., len(self.sizes) :]
        return jnp.concatenate([MultiDiscrete(self.sizes).to_floats(x), values], axis=-1)


Space: TypeAlias = Discrete | Box | MultiDiscrete | Hybrid


def split(space: Space, batch: Any) -> tuple[Any, Any]:
    """Splits values [B, ...] into their discrete parts and their continuous ones, each [B, n]."""
    flat = batch.reshape(len(batch), math.prod(space.shape))
    return flat[:, : len(space.sizes)], flat[:, len(space.sizes) :]


def in_range(space: Space, batch: np.ndarray) -> bool:
    """Whether each discrete part of the values [B, ...] is one of its choices."""
    index, _ = split(space, batch)
    return bool(((index >= 0) & (index < np.array(space.sizes)) & (index % 1 == 0)).all())

"""From raw observations to the floats that a torso takes."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import Array, Discrete, PyTree, Space, Spec

# Raw observations -> float32 arrays in the same tree. Agents call it on each micro-batch, so
# that rollouts keep their pixels as bytes.
Prepare: TypeAlias = Callable[[PyTree], PyTree]


def to_floats(spec: Spec, obs: PyTree) -> PyTree:
    """Discrete values become one-hot vectors, and bytes are scaled to [0, 1]."""

    def convert(space: Space, x: Array) -> Array:
        if isinstance(space, Discrete):
            return jax.nn.one_hot(x, space.size)
        return x.astype(jnp.float32) * (1 / 255 if space.dtype == "uint8" else 1.0)

    return jax.tree.map(convert, spec.obs, obs)


def example_inputs(spec: Spec) -> PyTree:
    """A batch of one, shaped as `to_floats` shapes it."""

    def zeros(space: Space) -> Array:
        return jnp.zeros((1, space.size) if isinstance(space, Discrete) else (1, *space.shape))

    return jax.tree.map(zeros, spec.obs)


def as_image(x: Array) -> Array | None:
    """A batch as [B, H, W, C], or None if it does not hold images.

    An image is [H, W], [H, W, C], [C, H, W] or a stack [N, H, W, C], with both sides at least 5.
    Of three axes, the shorter end one holds the channels.
    """
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] < x.shape[3]:
        x = jnp.moveaxis(x, 1, -1)
    elif x.ndim == 5:
        x = jnp.moveaxis(x, 1, 3).reshape(len(x), *x.shape[2:4], -1)
    return x if x.ndim == 4 and min(x.shape[1:3]) >= 5 else None

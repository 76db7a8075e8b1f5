"""The shapes of observations: batches, entries and images."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def placeholders(spaces: Any, *batch: Any) -> Any:
    """The shapes and types of a batch of values from these spaces."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype), spaces)


def select(obs: Any, keys: Collection[str] | None) -> Any:
    """These entries of an observation, or with None all of it."""
    return obs if keys is None else {key: obs[key] for key in keys}


def is_under(key: str, name: str) -> bool:
    """Whether the entry `key` of a flattened observation is `name`, or was nested within it."""
    return f"{key}/".startswith(f"{name}/")


def image_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The axes of the height and the width, or None if this is not the shape of an image.

    An image is [H, W], [H, W, C], [C, H, W] or a stack [N, H, W, C], with both sides at least 5.
    Of three axes, the shorter end one holds the channels.
    """
    if len(shape) not in (2, 3, 4):
        return None
    height = int(len(shape) == 4 or (len(shape) == 3 and shape[0] < shape[2]))
    return (height, height + 1) if min(shape[height : height + 2]) >= 5 else None


def is_planar(shape: tuple[int, ...]) -> bool:
    """Whether an image of this shape is channels-first: planes of [H, W], one after another."""
    return image_axes(shape) == (1, 2) and shape[3:] in ((), (1,))


def as_image(x: Array) -> Array | None:
    """Reshapes a batch of images to [B, H, W, C]. Returns None if it does not hold images."""
    if not (axes := image_axes(x.shape[1:])):
        return None
    x = jnp.moveaxis(x, (axes[0] + 1, axes[1] + 1), (1, 2))
    return x.reshape(*x.shape[:3], -1)

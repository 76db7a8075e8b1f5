"""Crop, grey scale and resize, for each image in a batch of observations."""

import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.envs.task import TransformConfig
from jaxrl.errors import require
from jaxrl.spaces.shapes import image_axes

CAMERA_SIDE = 36  # the least that the Nature CNN takes


def reshape_images(config: TransformConfig, obs: PyTree) -> PyTree:
    """Crops, greys and resizes each image, which keeps its type and the order of its axes."""
    if not config.tables_as_images and any(map(_is_camera, jax.tree.leaves(obs))):
        obs = jax.tree.map(_flat_if_table, obs)
    if not (any(config.crop) or config.grey or config.resize):
        return obs
    shapes = [x.shape[1:] for x in jax.tree.leaves(obs)]
    require(
        any(map(image_axes, shapes)),
        "Cropping, resizing and grey scale need images, but the observations have shape "
        f"{', '.join(map(str, shapes))}. Use an experiment for vector observations.",
    )
    return jax.tree.map(lambda x: _reshape_image(config, x), obs)


def _is_camera(batch: Array) -> bool:
    """Whether these are surely pictures: large ones, or bytes with channels."""
    if not (axes := image_axes(shape := batch.shape[1:])):
        return False
    large = min(shape[axis] for axis in axes) >= CAMERA_SIDE
    return large or (batch.dtype == jnp.uint8 and len(shape) > 2)


def _flat_if_table(batch: Array) -> Array:
    is_table = image_axes(batch.shape[1:]) and not _is_camera(batch)
    return batch.reshape(batch.shape[0], -1) if is_table else batch


def _reshape_image(config: TransformConfig, batch: Array) -> Array:
    if not (axes := image_axes(batch.shape[1:])):
        return batch
    sides = axes[0] + 1, axes[1] + 1
    x = jnp.moveaxis(batch, sides, (-2, -1))  # [B, ..., C, H, W]
    (height, width), (top, bottom, left, right) = x.shape[-2:], config.crop
    require(
        min(height - top - bottom, width - left - right) >= 5,
        f"--transform.crop {top} {bottom} {left} {right} leaves less than 5x5 of a "
        f"{height}x{width} image. Give the pixels to remove at the top, bottom, left and right.",
    )
    x = x[..., top : height - bottom, left : width - right].astype(jnp.float32)
    if config.grey and x.ndim > 3 and x.shape[-3] > 1:
        require(
            x.shape[-3] % 3 == 0,
            f"Grey scale needs red, green and blue, but the image has {x.shape[-3]} channels. "
            "Use --transform.no-grey.",
        )
        red, green, blue = (x[..., colour::3, :, :] for colour in range(3))
        x = 0.299 * red + 0.587 * green + 0.114 * blue  # ITU-R BT.601
    if config.resize:
        x = jax.image.resize(x, (*x.shape[:-2], *config.resize), "linear", antialias=True)
    x = jnp.round(x) if batch.dtype == jnp.uint8 else x
    return jnp.moveaxis(x.astype(batch.dtype), (-2, -1), sides)

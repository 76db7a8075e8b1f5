"""From raw observations to the floats that a torso takes."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree, Spec, Trajectory
from jaxrl.spaces.shapes import image_axes, is_under, placeholders

# Raw observations -> float32 arrays in the same tree. Agents call it on each minibatch, so
# that rollouts keep their pixels as bytes.
Prepare: TypeAlias = Callable[[PyTree], PyTree]


def to_floats(spec: Spec, obs: PyTree) -> PyTree:
    """Converts observations to floats: discrete values to one-hot vectors, bytes to [0, 1]."""
    floats = jax.tree.map(lambda space, x: space.to_floats(x), spec.obs, obs)
    for key in mask_keys(spec):  # its bytes are no pixels
        floats[key] = (floats[key] != 0).astype(jnp.float32)
    return floats


def mask_keys(spec: Spec) -> list[str]:
    """The entries of the observation that hold its action mask."""
    keys = spec.obs if spec.masked and isinstance(spec.obs, dict) else ()
    return [key for key in keys if is_under(key, "action_mask")]


def acted_on(batch: Trajectory) -> PyTree:
    """The observations that a batch's actions answered, as [T B, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x[:-1], 0, 2), batch.steps.obs)


def example_inputs(spec: Spec) -> PyTree:
    """Returns a batch of one all-zero observation, shaped as `to_floats` shapes it."""
    shapes = jax.eval_shape(lambda obs: to_floats(spec, obs), placeholders(spec.obs, 1))
    return jax.tree.map(jnp.zeros_like, shapes)


def random_shift(x: Array, distance: int, key: Array) -> Array:
    """Shifts each image at random by up to `distance` pixels, repeating its edge (DrQ, 2020)."""
    if not (axes := image_axes(x.shape[1:])):
        return x
    moving = [axis in axes for axis in range(x.ndim - 1)]
    padded = jnp.pad(x, [(0, 0), *((distance * moves,) * 2 for moves in moving)], mode="edge")
    corners = jax.random.randint(key, (len(x), len(moving)), 0, 2 * distance + 1)
    crop = partial(jax.lax.dynamic_slice, slice_sizes=x.shape[1:])
    return jax.vmap(crop)(padded, corners * jnp.array([moving]))

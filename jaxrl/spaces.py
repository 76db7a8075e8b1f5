"""Helpers for observation and action spaces: shapes, images and random actions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Array, Discrete, Player, PyTree, Space, Spec, TimeStep, Trajectory
from jaxrl.errors import require


def placeholders(spaces: PyTree, *batch: Any) -> PyTree:
    """The shapes and types of a batch of values from these spaces."""

    def placeholder(space: Space) -> jax.ShapeDtypeStruct:
        if isinstance(space, Discrete):
            return jax.ShapeDtypeStruct(batch, jnp.int32)
        return jax.ShapeDtypeStruct((*batch, *space.shape), space.dtype)

    return jax.tree.map(placeholder, spaces)


def example_rollout(agent: Player, policy: PyTree, spec: Spec) -> Trajectory:
    """The shapes and types of a trajectory, with T = 1 for every field."""

    def act(policy: PyTree, obs: PyTree) -> Trajectory:
        key, zeros = jax.random.key(0), jnp.zeros(spec.num_envs)
        step = TimeStep(obs, zeros, *[zeros.astype(bool)] * 3)
        carry = agent.init_carry(policy, jnp.arange(spec.num_envs), key)
        action, _, extras = agent.act(policy, carry, step, key, explore=True)
        steps, action, extras = jax.tree.map(lambda x: x[None], (step, action, extras))
        return Trajectory(steps, action, extras, None, zeros)

    return jax.eval_shape(act, policy, placeholders(spec.obs, spec.num_envs))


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


def random_actions(space: Space, count: int, key: Array) -> Array:
    """Samples `count` uniformly random actions. Continuous ones lie in [-1, 1]."""
    if isinstance(space, Discrete):
        return jax.random.randint(key, (count,), 0, space.size)
    return jax.random.uniform(key, (count, space.size), minval=-1, maxval=1)


def sometimes_random(action: Array, space: Space, chance: Array | float, key: Array) -> Array:
    """Replaces each environment's action by a uniformly random one, with this chance."""
    coin_key, action_key = jax.random.split(key)
    replaced = jax.random.uniform(coin_key, (len(action),)) < chance
    replaced = replaced.reshape(-1, *[1] * (action.ndim - 1))
    return jnp.where(replaced, random_actions(space, len(action), action_key), action)


def require_actions(spec: Spec, kind: type[Space], agent: str) -> None:
    """Raises unless the action space is of the `kind` that the named agent needs."""
    wanted, others = ("discrete", "sac") if kind is Discrete else ("continuous", "dqn")
    require(
        isinstance(spec.action, kind),
        f"{agent} needs {wanted} actions, and this environment has the other kind. "
        f"Use experiments.{others}_control or experiments.ppo_control.",
    )

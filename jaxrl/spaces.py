"""Helpers for observation and action spaces: shapes, images, masks and random actions."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import (
    Array,
    Box,
    Discrete,
    Hybrid,
    MultiDiscrete,
    Player,
    PyTree,
    Space,
    Spec,
    TimeStep,
    Trajectory,
)
from jaxrl.errors import require

ILLEGAL = -1e9  # the score of a masked choice. It is finite, so that 0 x log 0 is 0

# Each kind of action in words, and agents that take it.
_KINDS: dict[type[Space], tuple[str, tuple[str, ...]]] = {
    Discrete: ("discrete", ("dqn", "ppo")),
    Box: ("continuous", ("sac", "ppo")),
    MultiDiscrete: ("multi-discrete", ("ppo",)),
    Hybrid: ("mixed discrete and continuous", ("ppo",)),
}


def placeholders(spaces: PyTree, *batch: Any) -> PyTree:
    """The shapes and types of a batch of values from these spaces."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch, *x.shape), x.dtype), spaces)


def select(obs: PyTree, keys: Collection[str] | None) -> PyTree:
    """These entries of an observation, or with None all of it."""
    return obs if keys is None else {key: obs[key] for key in keys}


def is_under(key: str, name: str) -> bool:
    """Whether the entry `key` of a flattened observation is `name`, or was nested within it."""
    return f"{key}/".startswith(f"{name}/")


def example_rollout(agent: Player, policy: PyTree, spec: Spec) -> Trajectory:
    """The shapes and types of a trajectory, with T = 1 for every field."""

    def act(policy: PyTree, obs: PyTree) -> Trajectory:
        key, zeros = jax.random.key(0), jnp.zeros(spec.num_envs)
        mask = jnp.ones((spec.num_envs, sum(spec.action.sizes)), bool) if spec.masked else None
        no, info = zeros.astype(bool), dict.fromkeys(spec.info_keys, zeros) or None
        step = TimeStep(obs, zeros, no, no, no, mask, info)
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


def masked(scores: Array, mask: Array | None) -> Array:
    """Logits or Q-values, with those of illegal choices far below all others."""
    return scores if mask is None else jnp.where(mask, scores, ILLEGAL)


def by_part(scores: Array, sizes: tuple[int, ...]) -> Array:
    """Gives each discrete part a row: [..., sum(sizes)] -> [..., parts, max(sizes)], padded."""
    ends = np.cumsum(sizes)[:, None]
    places = ends - np.array(sizes)[:, None] + np.arange(max(sizes))
    rows = scores[..., np.minimum(places, ends - 1)]
    return masked(rows, jnp.broadcast_to(places < ends, rows.shape))


def best_actions(
    space: Space,
    outputs: Array,
    mask: Array | None = None,
    squash: Callable[[Array], Array] = lambda x: x,
) -> Array:
    """Outputs [B, size] -> actions: the best legal choices, and the other outputs squashed."""
    scores, values = jnp.split(outputs, [sum(space.sizes)], axis=1)
    parts = [by_part(masked(scores, mask), space.sizes).argmax(-1)] if space.sizes else []
    parts += [squash(values)] if space.continuous else []
    return jnp.hstack(parts).reshape(len(outputs), *space.shape)


def random_actions(space: Space, count: int, key: Array, mask: Array | None = None) -> Array:
    """Samples `count` uniformly random legal actions. Continuous ones lie in [-1, 1]."""
    if isinstance(space, Discrete) and mask is None:  # one draw instead of one for each choice
        return jax.random.randint(key, (count,), 0, space.size)
    outputs = jax.random.uniform(key, (count, space.size), minval=-1, maxval=1)
    return best_actions(space, outputs, mask)


def sometimes_random(
    action: Array, space: Space, chance: Array | float, key: Array, mask: Array | None = None
) -> Array:
    """Replaces each environment's action by a uniformly random legal one, with this chance."""
    coin_key, action_key = jax.random.split(key)
    replaced = jax.random.uniform(coin_key, (len(action),)) < chance
    replaced = replaced.reshape(-1, *[1] * (action.ndim - 1))
    return jnp.where(replaced, random_actions(space, len(action), action_key, mask), action)


def require_actions(spec: Spec, kind: type[Space], agent: str) -> None:
    """Raises unless the action space is of the `kind` that the named agent needs."""
    wanted, (found, others) = _KINDS[kind][0], _KINDS[type(spec.action)]
    require(
        isinstance(spec.action, kind),
        f"{agent} needs {wanted} actions, and this environment has {found} ones. "
        f"Use {' or '.join(f'experiments.{name}_control' for name in others)}.",
    )

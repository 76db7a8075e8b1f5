"""Chooses actions within a space and its mask: the best ones, or random ones."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.errors import require
from jaxrl.spaces.kinds import Box, Discrete, Hybrid, MultiDiscrete, Space

ILLEGAL = -1e9  # the score of a masked choice. It is finite, so that 0 x log 0 is 0

# Each kind of action in words, and agents that take it.
_KINDS: dict[type[Space], tuple[str, tuple[str, ...]]] = {
    Discrete: ("discrete", ("dqn", "ppo")),
    Box: ("continuous", ("sac", "ppo")),
    MultiDiscrete: ("multi-discrete", ("ppo",)),
    Hybrid: ("mixed discrete and continuous", ("ppo",)),
}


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


def require_actions(space: Space, kind: type[Space], agent: str) -> None:
    """Raises unless the action space is of the `kind` that the named agent needs."""
    wanted, (found, others) = _KINDS[kind][0], _KINDS[type(space)]
    require(
        isinstance(space, kind),
        f"{agent} needs {wanted} actions, and this environment has {found} ones. "
        f"Use {' or '.join(f'experiments.{name}_control' for name in others)}.",
    )

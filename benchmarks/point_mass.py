"""A JAX environment for a machine that has no suite of them installed."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces

from jaxrl.core import Array


class PointMass:
    """Push a mass to the origin of a plane. The state is its place and its velocity."""

    observation_space, action_space = spaces.Box(-100, 100, (4,)), spaces.Box(-1, 1, (2,))
    max_episode_steps = 100

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-1, maxval=1)
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> tuple[Any, ...]:
        velocity = 0.9 * state[2:] + 0.1 * action
        state = jnp.concatenate([state[:2] + 0.1 * velocity, velocity])
        return state, state, -jnp.linalg.norm(state[:2]), False, False, {}

# walk.py
import jax
import jax.numpy as jnp
from gymnasium import spaces


class Walk:
    """Step left or right, to reach the origin."""

    observation_space, action_space = spaces.Box(-30, 30, (1,)), spaces.Discrete(2)
    max_episode_steps = 20

    def __init__(self, stride=1.0):  # from --env-option stride=0.5
        self.stride = stride

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=-8, maxval=8)
        return x, x  # state, obs

    def step(self, x, action, key):
        x += self.stride * (2 * action - 1)
        arrived = jnp.abs(x[0]) < 1
        return x, x, -1.0, arrived, False, {"success": arrived}  # terminated, truncated, info

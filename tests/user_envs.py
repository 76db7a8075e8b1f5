"""Environments as users write them: with structured spaces, masks, costs and privileged state."""

import os
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

LEVERS = spaces.MultiDiscrete([3, 2], start=[4, 0])
MIXED = spaces.Dict(aim=spaces.Box(10, 14, (1,)), levers=LEVERS)


class Order(gymnasium.Env):
    """One step, which pays up to 1 for the action that the observation orders."""

    observation_space = spaces.Tuple([LEVERS, spaces.Dict(far=spaces.MultiBinary(1))])

    def __init__(self, mixed=False):
        self.action_space = MIXED if mixed else LEVERS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random.integers
        self.obs = LEVERS.start + draw(LEVERS.nvec), {"far": draw(2, size=1)}
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.obs, float(payment(self.obs, action)), True, False, {}


def payment(obs, action):
    if not isinstance(action, dict):
        return (action == obs[0]).mean()
    miss = abs(action["aim"] - 11 - 2 * obs[1]["far"]).sum()
    return (payment(obs, action["levers"]) + 1 - miss / 2) / 2


class PureOrder:
    observation_space, action_space = Order.observation_space, MIXED

    def reset(self, key):
        drawn = jax.random.randint(key, (3,), 0, np.array([3, 2, 2]))
        obs = drawn[:2] + LEVERS.start, {"far": drawn[2:]}
        return obs, obs

    def step(self, obs, action, key):
        return obs, obs, payment(obs, action), True, False, {}


class Doors(gymnasium.Env):
    """Three steps. Door i pays i and costs 1, and one that is locked is an error.

    The observation does not show the locks. Two are drawn, and at the end all doors are locked.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, source="info", dies_at=None, render_mode=None):
        self.source, self.dies_at, self.lifetime = source, dies_at, 0
        self.observation_space = spaces.Box(0, 3, (1,))
        if source == "obs":
            masks = spaces.MultiBinary(4)
            self.observation_space = spaces.Dict(time=self.observation_space, action_mask=masks)
        if source == "method":
            self.action_masks = lambda: self.open.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        assert self.open[action], f"Door {action} is locked."
        self.time, self.lifetime = self.time + 1, self.lifetime + 1
        if self.lifetime == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        obs, info = self.observe()
        return obs, float(action), self.time == 3, False, info | {"cost": 1, "door": action}

    def observe(self):
        self.open = self.np_random.permutation([0, 0, 1, 1]).astype(np.int8) * (self.time < 3)
        obs, named = np.float32([self.time]), {"action_mask": self.open}
        obs = named | {"time": obs} if self.source == "obs" else obs
        return obs, named if self.source == "info" else {}


class PureDoors:
    """A locked door pays NaN, which stops a run."""

    action_space = Doors.action_space

    def __init__(self, source="info"):
        self.source, self.observation_space = source, Doors(source).observation_space
        if source == "method":
            self.action_masks = lambda state: state[1]

    def reset(self, key):
        state, obs, info = self.observe(0, key)
        return (state, obs) if self.source == "late" else (state, obs, info)

    def step(self, state, action, key):
        reward = jnp.where(state[1][action], action, jnp.nan)
        state, obs, info = self.observe(state[0] + 1, key)
        return state, obs, reward, state[0] == 3, False, info | {"cost": 1, "door": action}

    def observe(self, time, key):
        unlocked = (jax.random.permutation(key, 4) < 2) & (time < 3)
        obs, named = jnp.float32([time]), {"action_mask": unlocked}
        obs = named | {"time": obs} if self.source == "obs" else obs
        return (time, unlocked), obs, named if self.source in ("info", "late") else {}


class Spied(gymnasium.Env):
    """One step, which pays for the sign of `state`, and 5 more if `privileged_state` is 1."""

    observation_space = spaces.Dict(
        {x: spaces.Box(-1, 1, (1,)) for x in ("state", "privileged_state")}
    )

    def __init__(self, box=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {
            x: self.np_random.choice(np.float32([-1, 1]), 1) for x in self.observation_space
        }
        return self.obs, {}

    def step(self, action):
        right = (np.sum(action) > 0) == (self.obs["state"][0] > 0)
        return self.obs, right + 5.0 * (self.obs["privileged_state"][0] > 0), True, False, {}

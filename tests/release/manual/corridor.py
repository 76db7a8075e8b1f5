# corridor.py
import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, length=10):  # from --env-option length=20
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.zeros(1), {}

    def step(self, action):
        self.place = max(self.place + 2 * action - 1, 0)
        obs, arrived = np.array([self.place / self.length]), self.place == self.length
        return obs, -1.0, arrived, False, {"retreats": action == 0}

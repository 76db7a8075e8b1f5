# dial.py
import gymnasium
import numpy as np


class Dial(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.target = self.np_random.uniform(-1, 1, 2)
        return np.array([self.place, self.target]), {}

    def step(self, action):
        self.place = np.clip(self.place + 0.1 * action[0], -1, 1)
        distance = abs(self.place - self.target)
        arrived = distance < 0.05
        return np.array([self.place, self.target]), -distance, arrived, False, {"success": arrived}

# shaping.py
from gymnasium.wrappers import TransformReward


def step_cost(env):
    return TransformReward(env, lambda reward: reward - 0.1)

"""Trains a peer's agent with its own defaults, and prints its score for `benchmarks.suite`."""

from typing import Any

import envpool
import gymnasium
import jax
import numpy as np
import torch
import tyro
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from benchmarks.time_peers import make_model, use_threads

EPISODES, SCORING_SEED = 100, 10**6


class OneOfEnvPool(gymnasium.Env[Any, Any]):
    """The task that jaxrl plays, as a single environment with flat observations."""

    def __init__(self, env: str, action_repeat: int, seed: int) -> None:
        self._pool: Any = envpool.make_gymnasium(env, num_envs=1, seed=seed)
        self._repeat, self.action_space = action_repeat, self._pool.action_space
        self.observation_space = gymnasium.spaces.flatten_space(self._pool.observation_space)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self._flat(self._pool.reset()[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._repeat):
            obs, [reward], [terminated], [truncated], _ = self._pool.step(np.array([action]))
            total += reward
            if terminated or truncated:
                break
        return self._flat(obs), total, terminated, truncated, {}

    def _flat(self, batch: Any) -> Any:
        obs = jax.tree.map(lambda x: x[0], batch)
        return gymnasium.spaces.flatten(self._pool.observation_space, obs)


def main(library: str, agent: str, env: str, steps: int, action_repeat: int, seed: int, /) -> None:
    """Print the mean return of the last policy's likeliest actions."""

    def make(seed: int) -> Any:
        return VecMonitor(DummyVecEnv([lambda: OneOfEnvPool(env, action_repeat, seed)]))

    use_threads(1, env, 1)
    torch.distributions.Distribution.set_default_validate_args(False)  # the same results, sooner
    model = make_model(library, agent, make(seed), pixels=False, seed=seed).learn(steps)
    print(evaluate_policy(model, make(SCORING_SEED), EPISODES)[0])


if __name__ == "__main__":
    tyro.cli(main)

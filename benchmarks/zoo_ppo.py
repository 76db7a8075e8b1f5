"""Trains a peer's PPO with RL Baselines3 Zoo's settings, for `benchmarks.time_to_score`."""

import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

import torch
import tyro
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from benchmarks.time_peers import PoolAsVecEnv, make_model, use_threads

MUJOCO_NETWORK = {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256]}


class Recipe(NamedTuple):
    num_envs: int
    steps: int
    settings: dict[str, Any]


def _to_zero(start: float) -> LinearSchedule:
    return LinearSchedule(start, 0.0, 1.0)


# The zoo's hyperparams/ppo.yml at commit 00128b5d, for the v4 tasks and for Atari.
RECIPES = {
    "CartPole-v1": Recipe(
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        | {"learning_rate": _to_zero(1e-3), "clip_range": _to_zero(0.2), "ent_coef": 0.0},
    ),
    "Hopper-v5": Recipe(
        1,
        1_000_000,
        {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99}
        | {"learning_rate": 9.80828e-05, "clip_range": 0.2, "ent_coef": 0.00229519}
        | {"max_grad_norm": 0.7, "vf_coef": 0.835671},
    ),
    "HalfCheetah-v5": Recipe(
        1,
        1_000_000,
        {"n_steps": 512, "batch_size": 64, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.92}
        | {"learning_rate": 2.0633e-05, "clip_range": 0.1, "ent_coef": 0.000401762}
        | {"max_grad_norm": 0.8, "vf_coef": 0.58096},
    ),
    "Pong-v5": Recipe(
        8,
        10_000_000,
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
        | {"learning_rate": _to_zero(2.5e-4), "clip_range": _to_zero(0.1), "ent_coef": 0.01},
    ),
}


class EpisodeLog(BaseCallback):  # type: ignore[misc]
    """Writes each episode's step and return, under the names that jaxrl's log gives them."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file = file
        print("step,return", file=file, flush=True)

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                print(f"{self.num_timesteps},{info['episode']['r']}", file=self._file, flush=True)
        return True


def _relu(library: str) -> Any:
    if library == "sbx":
        from flax.linen import relu  # here, or it would count in Stable-Baselines3's start-up

        return relu
    return torch.nn.ReLU


def main(library: Literal["stable_baselines3", "sbx"], env: str, seed: int, run_dir: Path) -> None:
    """Train to the zoo's budget, and log the episodes in RUN_DIR/episodes.csv."""
    recipe, pixels = RECIPES[env], env == "Pong-v5"
    use_threads(len(os.sched_getaffinity(0)) if pixels else 1, env, recipe.num_envs)
    # Pong has one life and rewards of 1 or -1, so the monitor sees whole games and raw scores.
    envs = VecMonitor(PoolAsVecEnv(env, recipe.num_envs, pixels, seed * recipe.num_envs))
    settings = dict(recipe.settings)
    if env in ("Hopper-v5", "HalfCheetah-v5"):
        envs = VecNormalize(envs, gamma=settings["gamma"])
        settings["policy_kwargs"] = MUJOCO_NETWORK | {"activation_fn": _relu(library)}
    model = make_model(library, "ppo", envs, pixels, seed=seed, **settings)
    with (run_dir / "episodes.csv").open("w") as file:
        model.learn(recipe.steps, callback=EpisodeLog(file))


if __name__ == "__main__":
    tyro.cli(main)

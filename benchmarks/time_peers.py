"""Times Stable-Baselines3 and SBX."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import envpool
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks.rows import CAPACITY, CG_ITERATIONS, EPSILON, LEARNING_RATE, TARGET_PERIOD, Row


def _pool_threads(env: str, num_envs: int) -> int:
    """As jaxrl does: one for the cheapest steps, else one per CPU."""
    return (
        1
        if env.startswith(("CartPole", "Pendulum"))
        else min(len(os.sched_getaffinity(0)), num_envs)
    )


def use_threads(threads: int, env: str, num_envs: int) -> None:
    """Sets the compute threads of torch and XLA."""
    if threads == 1 == _pool_threads(env, num_envs):  # they take turns, as jaxrl's do on one core
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(threads)
    os.environ["PJRT_NPROC"] = str(threads)  # XLA's threads, for SBX


def make_model(library: str, agent: str, envs: VecEnv, pixels: bool, **settings: Any) -> Any:
    """A peer's agent, on the device and in the layout that suit it."""
    model = getattr(import_module(library), agent.upper())(
        "CnnPolicy" if pixels else "MlpPolicy",
        envs,
        # Their own advice is to keep PPO's small networks on the CPU.
        device="cpu" if agent in ("ppo", "trpo", "a2c") and not pixels else "auto",
        **settings,
    )
    if pixels and library == "stable_baselines3":
        model.policy.to(memory_format=torch.channels_last)  # torch's faster layout
    return model


class PoolAsVecEnv(VecEnv):  # type: ignore[misc]
    """The least that the peers need: resets in the same step, and the final observation."""

    def __init__(self, env: str, num_envs: int, pixels: bool, seed: int = 1) -> None:
        options: dict[str, Any] = {"reward_clip": True, "episodic_life": True} if pixels else {}
        self.pool = envpool.make_gymnasium(
            env, num_envs=num_envs, num_threads=_pool_threads(env, num_envs), seed=seed, **options
        )
        action: Any = self.pool.action_space
        if isinstance(action, spaces.Box):
            action = spaces.Box(action.low.astype(np.float32), action.high.astype(np.float32))
        super().__init__(num_envs, self.pool.observation_space, action)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> Any:
        result: Any = self.pool.recv()
        obs, reward, terminated, truncated, _ = result
        done = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in done]
        if len(ended := np.flatnonzero(done)):
            for env in ended:
                infos[env]["terminal_observation"] = obs[env].copy()
                infos[env]["TimeLimit.truncated"] = truncated[env]
            obs[ended] = self.pool.reset(ended)[0]
        return obs, reward, done, infos

    def get_attr(self, *args: Any, **kwargs: Any) -> list[None]:
        return [None] * len(self.pool)

    def close(self) -> None:
        self.pool.close()

    # Abstract in VecEnv, and never called in training.
    set_attr = env_method = env_is_wrapped = get_attr


class Pauses(BaseCallback):  # type: ignore[misc]
    """Calls `pause` after every so many rollouts and their updates."""

    def __init__(self, rollouts: int, pause: Callable[[], object]) -> None:
        super().__init__()
        self._rollouts, self._pause, self._done = rollouts, pause, 0

    def _on_rollout_start(self) -> None:
        if self._done and self._done % self._rollouts == 0:
            self._pause()
        self._done += 1

    def _on_step(self) -> bool:
        return True


def _settings(row: Row) -> dict[str, Any]:
    if row.agent == "a2c":
        return {"n_steps": row.rollout_length}
    on_policy = {"n_steps": row.rollout_length, "batch_size": row.batch_size}
    if row.agent == "ppo":
        return on_policy | {"n_epochs": row.epochs}
    if row.agent == "trpo":
        return on_policy | {"n_critic_updates": row.epochs, "cg_max_steps": CG_ITERATIONS}
    # Rounds of several updates let SBX compile them into one call, as jaxrl does.
    replay = {
        "batch_size": row.batch_size,
        "buffer_size": CAPACITY,
        "learning_starts": row.warm_up_steps,
        "train_freq": row.rollout_length,
        "gradient_steps": row.rollout_size // row.steps_per_update,
    }
    if row.agent == "dqn":
        epsilon = {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
        return replay | epsilon | {"target_update_interval": TARGET_PERIOD}
    return replay | {"policy_kwargs": {"net_arch": [256, 256]}}


def _autocast_torsos(policy: Any, device: str) -> None:
    """Runs the Nature CNN, or else the MLPs, in bfloat16."""
    modules = [*policy.modules()]
    torsos = [x for x in modules if isinstance(x, NatureCNN)]
    for torso in torsos or [x for x in modules if isinstance(x, torch.nn.Sequential)]:
        forward = torch.autocast(device, torch.bfloat16)(torso.forward)
        torso.forward = lambda x, forward=forward: forward(x).float()


def train_in_intervals(library: str, row: Row, threads: int, pause: Callable[[], object]) -> None:
    """Trains until `pause` raises. It is called after each interval."""
    use_threads(threads, row.env, row.num_envs)
    settings = _settings(row) | {"learning_rate": LEARNING_RATE}
    if row.in_python:
        envs = DummyVecEnv([partial(gymnasium.make, row.env)] * row.num_envs)
        relu = torch.nn.ReLU if library == "stable_baselines3" else import_module("jax.nn").relu
        settings["policy_kwargs"] = {"net_arch": [64, 64], "activation_fn": relu}
    else:
        envs = PoolAsVecEnv(row.env, row.num_envs, row.pixels)
    model = make_model(library, row.agent, envs, row.pixels, **settings)
    if row.dtype == "bfloat16":
        _autocast_torsos(model.policy, model.device.type)
    model.learn(10**9, callback=Pauses(row.peer_rollouts, pause))

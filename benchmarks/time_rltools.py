"""Times RLtools on a Gymnasium environment. It keeps no logs, and plays no evaluations here."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium
import rltools

from benchmarks.rows import CAPACITY, LEARNING_RATE, Row


def _settings(row: Row) -> dict[str, int]:
    """Its default networks are the row's: two layers of 64 ReLUs."""
    if row.agent == "ppo":
        return {
            "ON_POLICY_RUNNER_STEPS_PER_ENV": row.rollout_length,
            "N_EPOCHS": row.epochs,
            "BATCH_SIZE": row.batch_size,
        }
    sizes = {"ACTOR_BATCH_SIZE": row.batch_size, "CRITIC_BATCH_SIZE": row.batch_size}
    return sizes | {"REPLAY_BUFFER_CAP": CAPACITY}


def _within_one(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    """RLtools needs actions between -1 and 1. A wrapper that rescaled them would slow it."""
    env.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape)
    return env


def train_in_intervals(row: Row, threads: int, pause: Callable[[], object]) -> None:
    """Trains until `pause` raises. It compiles itself with g++ first."""
    os.environ["MKL_NUM_THREADS"] = str(threads)
    module: Any = getattr(rltools, row.agent.upper())(
        lambda: _within_one(gymnasium.make(row.env, disable_env_checker=True)),
        enable_evaluation=False,
        N_ENVIRONMENTS=row.num_envs,
        STEP_LIMIT=10**9,
        OPTIMIZER_ALPHA=LEARNING_RATE,
        **_settings(row),
    )
    state = module.State(1)
    while True:
        for _ in range(row.rollouts_of("rltools")):
            state.step()
        pause()

"""Times rejax on gymnax. It keeps no logs, and plays no evaluations here."""

import os
from collections.abc import Callable
from typing import Any

import jax
import rejax

from benchmarks.rows import CAPACITY, EPSILON, LEARNING_RATE, TARGET_PERIOD, Row


def _algorithm(row: Row) -> tuple[Any, int]:
    """The algorithm, and the number of its own iterations in an interval."""
    shared = {
        "env": row.env.removeprefix("gymnax/"),
        "num_envs": row.num_envs,
        "learning_rate": LEARNING_RATE,
    }
    if row.agent == "ppo":
        ppo = rejax.PPO.create(
            **shared,
            num_steps=row.rollout_length,
            num_epochs=row.epochs,
            num_minibatches=row.rollout_size // row.batch_size,
            agent_kwargs={"activation": "tanh"},
        )
        return ppo, row.peer_rollouts
    dqn = rejax.DQN.create(
        **shared,
        num_epochs=row.num_envs // row.steps_per_update,  # after each step
        buffer_size=CAPACITY,
        fill_buffer=row.rollout_size,
        batch_size=row.batch_size,
        eps_start=EPSILON,
        eps_end=EPSILON,
        target_update_freq=TARGET_PERIOD,
        polyak=0.0,
        ddqn=False,
        agent_kwargs={"activation": "relu"},
    )
    return dqn, row.peer_rollouts * row.rollout_length


def train_in_intervals(row: Row, threads: int, pause: Callable[[], object]) -> None:
    """Trains until `pause` raises. Each interval is one compiled call."""
    if threads == 1:  # it is faster when it stays on one core
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["PJRT_NPROC"] = str(threads)
    algorithm, count = _algorithm(row)

    def interval(state: Any) -> Any:
        return jax.lax.fori_loop(0, count, lambda _, x: algorithm.train_iteration(x), state)

    init, keys = algorithm.init_state, jax.random.split(jax.random.PRNGKey(0), row.seeds)
    state = jax.jit(jax.vmap(init))(keys) if row.seeds > 1 else jax.jit(init)(keys[0])
    train = jax.jit(jax.vmap(interval) if row.seeds > 1 else interval, donate_argnums=0)
    state = train(state)  # which makes weak types strong, so that the next call compiles again
    while True:
        state = jax.block_until_ready(train(state))
        pause()

"""A row's limit: its fastest bare stepping, plus its networks' products at the best rate.

That rate is the best in float32 of NumPy, torch, JAX and the CPU kernel, on all cores.
"""

import importlib.util
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.rows import CG_ITERATIONS, Row
from jaxrl.agents.hiro import HIROConfig
from jaxrl.core import Discrete
from jaxrl.envs import ids
from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task
from jaxrl.ops.layers import dense
from jaxrl.process.machine import available_cpus, thread_ids

SECONDS = 0.25  # for each way of stepping or multiplying


class Cost(NamedTuple):
    """Floating-point operations for one sample."""

    forward: float
    gradient: float  # forward and backward, with no gradient for the input


def _layers(*products: float) -> Cost:
    return Cost(2 * sum(products), 6 * sum(products) - 2 * products[0])


def _mlp(*sizes: int) -> Cost:
    return _layers(*(rows * columns for rows, columns in pairwise(sizes)))


def flops_per_step(row: Row, inputs: int, actions: int) -> float:
    """Of the matrix products that the algorithm cannot do without."""
    if row.pixels:
        convolutions = 20**2 * 8 * 8 * 4 * 32, 9**2 * 4 * 4 * 32 * 64, 7**2 * 3 * 3 * 64 * 64
        net = _layers(*convolutions, 7**2 * 64 * 512, 512 * actions)
        if row.agent == "dqn":
            samples = row.batch_size / row.steps_per_update
            return net.forward + samples * (net.forward + net.gradient)
        return net.forward + row.epochs * net.gradient
    if row.agent in ("cem", "cma-es"):
        return _mlp(inputs, actions).forward
    if row.agent == "bc":
        policy = _mlp(inputs, 64, 64, actions)
        return policy.forward + row.batch_size / row.steps_per_update * policy.gradient
    if row.agent in ("ppo", "trpo", "a2c"):
        policy, value = _mlp(inputs, 64, 64, actions), _mlp(inputs, 64, 64, 1)
        shared = policy.forward + value.forward + row.epochs * value.gradient
        if row.agent != "trpo":
            return shared + row.epochs * policy.gradient
        fisher_product = 2 * (policy.gradient - policy.forward)  # one pass each way
        return shared + policy.gradient + CG_ITERATIONS * fisher_product + policy.forward
    hiro, width = HIROConfig(), 128 if row.agent == "hiro" else 256
    actor = _mlp(inputs, width, width, actions * (2 if row.agent == "sac" else 1))
    critic = _mlp(inputs + actions, width, width, 1)
    critics, judges, delay = {"ddpg": (1, 1, 1), "sac": (2, 2, 1)}.get(row.agent, (2, 1, 2))
    fit = actor.forward + critics * (critic.forward + critic.gradient)
    update = fit + (actor.gradient + judges * 2 * critic.forward) / delay
    if row.agent == "hiro":  # TD3 on both levels, taken as equally large, and the relabelling
        relabel = (hiro.relabel_samples + 2) * hiro.subgoal_period * actor.forward
        update = (1 + hiro.low_updates) * update + relabel
    return actor.forward + row.batch_size / row.steps_per_update * update


def best_rate(work: Callable[[], object]) -> float:
    """Calls per second, by the quickest call after the first."""
    work()
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < SECONDS:
        work()
        marks.append(time.perf_counter())
    return 1 / float(np.diff(marks).min())


_square = jax.jit(lambda x: x @ x)
_square_as_layer = jax.jit(lambda x: dense(x, x, x[0]))


def product_rates() -> dict[str, float]:
    """Float32 operations per second, on all cores or on the accelerator."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    host = np.random.default_rng(0).random((size, size), np.float32)
    device, small = jax.device_put(host), host[:1024, :1024].copy()
    rates = {
        "numpy": 1024**3 * best_rate(lambda: small @ small),
        "jax": size**3 * best_rate(lambda: _square(device).block_until_ready()),
        "jaxrl": size**3 * best_rate(lambda: _square_as_layer(device).block_until_ready()),
    }
    if importlib.util.find_spec("torch"):
        import torch

        tensor = torch.from_numpy(small)
        rates["torch"] = 1024**3 * best_rate(lambda: tensor @ tensor)
    return {library: 2 * rate for library, rate in rates.items()}


def measure_in_turns(row: Row, pause: Callable[[dict[str, float]], object]) -> None:
    """Hands `pause` the limit's parts, again and again. It needs a process of its own."""
    task, cores = ids.resolve(Task(env=row.env)), os.sched_getaffinity(0)
    length = max((100 if row.pixels else 500) // row.num_envs, 8)
    counts = sorted({1, min(available_cpus(), row.num_envs)})
    pools = [make_pool(task, range(row.num_envs), threads=threads) for threads in counts]
    inputs = sum(space.size for space in jax.tree.leaves(pools[0].observations.space))
    flops = flops_per_step(row, inputs, pools[0].actions.space.size)
    ways = [_ways_to_step(pool, length) for pool in pools]
    while True:
        rates = [best_rate(way) for own in ways for way in own]
        _confine({max(cores)})  # one thread steps faster on its caller's core
        rates += [best_rate(way) for way in ways[0]]
        _confine(cores)
        pause(
            {
                "bare_steps_per_second": max(rates) * length * row.num_envs,
                "flops_per_step": flops,
                "product_flops_per_second": max(product_rates().values()),
            }
        )


def _confine(cores: set[int]) -> None:
    for thread in thread_ids():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


def _ways_to_step(pool: Any, length: int) -> list[Callable[[], None]]:
    """A rollout of random actions from Python, and in one compiled call."""
    space, rng, shape = pool.actions.space, np.random.default_rng(0), (length, pool.num_envs)
    if isinstance(space, Discrete):
        actions = rng.integers(space.size, size=shape, dtype=np.int32)
    else:
        actions = rng.uniform(-1, 1, (*shape, space.size)).astype(np.float32)
    pool.reset()
    handle, step, *_ = pool.traced()

    @jax.jit
    def compiled(handle: Any, actions: Any) -> Any:
        return jax.lax.scan(lambda handle, x: (step(handle, x)[0], None), handle, actions)[0]

    def from_python() -> None:
        for action in actions:
            pool.step(action)

    def in_one_call() -> None:
        jax.block_until_ready(compiled(handle, actions))

    return [from_python, in_one_call]

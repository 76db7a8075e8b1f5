"""What half-pools gain beside a slow policy: python -m benchmarks.half_pools

The policy stands in for an accelerator. It sleeps, and so uses no core, for as long as the
emulators take to step the same number of environments.
"""

import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from benchmarks.timing import write_json
from jaxrl import Task
from jaxrl.core import Array, Plan, PyTree, TimeStep
from jaxrl.envs import ids
from jaxrl.envs.half_pools import HalfPools
from jaxrl.envs.make import make_pool
from jaxrl.envs.pool import Pool
from jaxrl.envs.transforms import Transform
from jaxrl.process.machine import available_cpus
from jaxrl.training.actors import Actor

THREADS = max(available_cpus() - 1, 1)


@dataclass(frozen=True)
class Sleeper:
    """Plays action 0. Its policy is the seconds that it takes for each environment."""

    plan: Plan

    def init_carry(self, policy: PyTree, env_ids: Array, key: Array) -> PyTree:
        return ()

    def act(
        self, policy: PyTree, carry: PyTree, step: TimeStep, key: Array, *, explore: bool
    ) -> tuple[Array, PyTree, PyTree]:
        def sleep(seconds: Any, reward: Any) -> np.ndarray:
            time.sleep(float(seconds) * len(reward))
            return np.zeros(len(reward), np.int32)

        action = jax.ShapeDtypeStruct(step.reward.shape, np.int32)
        return jax.pure_callback(sleep, action, policy, step.reward), (), ()


def _seconds_per_step(pool: Pool, steps: int) -> np.float32:
    began = time.perf_counter()
    for _ in range(steps):
        pool.step(np.zeros(pool.num_envs, np.int32))
    return np.float32((time.perf_counter() - began) / steps / pool.num_envs)


def main(
    num_envs: int = 64,
    threads: int = THREADS,
    length: int = 32,
    turns: int = 5,
    out: Path = Path("runs/half-pools.json"),
) -> None:
    """Collect Pong on one pool and on two halves in turns. Run nothing else meanwhile.

    Args:
        num_envs: In all.
        threads: The emulators'. One core is left to the host, whose work would wait behind them.
        length: Of a rollout, which is one turn.
        turns: For each way, after one of warm-up.
        out: The results as JSON.
    """
    task, results = ids.resolve(Task(env="Pong")), {}
    with ExitStack() as stack:
        # Bare steps have a pool of their own: an actor's may be stepped by nothing else.
        bare, whole, even, odd = (
            stack.enter_context(closing(make_pool(task, range(num_envs)[share], threads=threads)))
            for share in (slice(None), slice(None), slice(0, None, 2), slice(1, None, 2))
        )
        bare.reset()
        for way, compiled in ("compiled", True), ("from Python", False):
            shared = Transform(), np.float32(0), jax.random.key(0)
            actors = [
                Actor(Sleeper(Plan(length)), pool, *shared, compile_rollout=compiled)
                for pool in (whole, HalfPools(even, odd))
            ]
            rates = []
            for _ in range(turns + 1):
                latency, own = _seconds_per_step(bare, length), []
                for actor in actors:
                    began = time.perf_counter()
                    actor.collect(latency)
                    own.append(num_envs * length / (time.perf_counter() - began))
                rates.append({"bare": 1 / float(latency), "one pool": own[0], "halves": own[1]})
            ratios = [x["halves"] / x["one pool"] for x in rates[1:]]
            results[way] = {"steps_per_second": rates[1:], "ratio": statistics.median(ratios)}
            print(f"{way}: {results[way]['ratio']:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    write_json(out, results)


if __name__ == "__main__":
    tyro.cli(main)

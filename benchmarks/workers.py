"""What worker processes gain on a slow environment: python -m benchmarks.workers"""

import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
import tyro

from benchmarks.timing import write_json
from experiments.ppo_control import DEFAULTS
from jaxrl import Task
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.envs.transforms import Transform
from jaxrl.training.actors import Actor

STEP_SECONDS = 0.005


class SlowCartPole(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        end = time.thread_time() + STEP_SECONDS
        while time.thread_time() < end:
            pass
        return self.env.step(action)


def main(workers: int = 2, turns: int = 3, out: Path = Path("runs/workers.json")) -> None:
    """Collect the rollouts of ppo_control in one process and in workers, in turns.

    Args:
        workers: Processes. Run nothing else meanwhile.
        turns: For each way, after one of warm-up.
        out: The results as JSON.
    """
    task, count = ids.resolve(Task(env="benchmarks.workers:SlowCartPole")), DEFAULTS.num_envs
    agent, key = DEFAULTS.agent.build(find_spec(task, count)), jax.random.key(0)
    policy, rates = jax.jit(agent.init)(key).policy, []
    with ExitStack() as stack:
        pools = (make_pool(task, range(count), workers=number) for number in (0, workers))
        actors = [
            Actor(agent, stack.enter_context(closing(pool)), Transform(), policy, key)
            for pool in pools
        ]
        for _ in range(turns + 1):
            own, rollouts = [], []
            for actor in actors:
                began = time.perf_counter()
                rollouts.append(actor.collect(policy))
                own.append(rollouts[-1][1].score.size / (time.perf_counter() - began))
            jax.tree.map(np.testing.assert_array_equal, *rollouts)
            rates.append({"one process": own[0], "workers": own[1]})
    ratios = [x["workers"] / x["one process"] for x in rates[1:]]
    result = {"workers": workers, "steps_per_second": rates[1:], "ratio": statistics.median(ratios)}
    print(f"{result['ratio']:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), and the same rollouts")
    write_json(out, result)


if __name__ == "__main__":
    tyro.cli(main)

"""The memory and the sampling time of Atari replay: python -m benchmarks.replay"""

import json
import statistics
import tempfile
import timeit
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import tyro

from experiments.dqn_atari import DEFAULTS
from jaxrl.core import State
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool
from jaxrl.envs.transforms import Transform
from jaxrl.replay.sampling import Priorities, draw_uniformly
from jaxrl.runs.checkpoints import Checkpoints, Record, by_path
from jaxrl.runs.replay_files import ReplayState
from jaxrl.training.actor import Actor
from jaxrl.training.sources import make_ring

BATCH = 1, 32


def _resident_gb(field: str) -> float:
    """VmRSS is the process's resident memory now, and VmHWM its peak."""
    line = next(
        x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e9


def _measure(capacity: int) -> dict[str, float]:
    """dqn_atari's ring, filled to the end and beyond with one real rollout of Pong."""
    replay = replace(DEFAULTS.agent.replay, capacity=capacity)
    config = ids.resolve(replace(DEFAULTS, agent=replace(DEFAULTS.agent, replay=replay)))
    spec, key = find_spec(config, config.num_envs), jax.random.key(0)
    agent = config.agent.build(spec)
    policy = jax.jit(agent.init)(key).policy
    actor = Actor(agent, make_pool(config, range(spec.num_envs)), Transform(), policy, key)
    rollout, report = jax.device_get(actor.collect(policy))

    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may itself be memory
        checkpoints = Checkpoints(Path(folder))
        checkpoints.save(Record(), State(policy, ()), None)
        before, ring = _resident_gb("VmRSS"), make_ring(config, agent, policy, spec)
        assert ring is not None
        priorities, rng = Priorities(ring, replay), np.random.default_rng(0)
        while ring.newest < ring.length:
            starts = ring.starts
            ring.add(rollout, report.reset)
            priorities.follow(starts)
        full = _resident_gb("VmRSS")
        state = ReplayState(by_path(ring.columns), ring.newest, {"p": priorities.tree.weights})
        checkpoints.save(Record(1), State(policy, ()), None, state)
        peak = _resident_gb("VmHWM")

    def uniform() -> None:
        ring.gather(*draw_uniformly(ring, BATCH, rng))

    def prioritised() -> None:
        draw = priorities.draw(BATCH, rng, 0.5)
        ring.gather(*draw)
        priorities.update(draw.rows, draw.envs, rng.random(BATCH))

    times = {
        f"{sample.__name__}_ms": 1e3
        * statistics.median(timeit.repeat(sample, number=1, repeat=1000))
        for sample in (uniform, prioritised)
    }
    return times | {"full_gb": full - before, "saving_gb": peak - before, "process_gb": peak}


def main(capacities: tuple[int, ...] = (100_000, 1_000_000), out: Path | None = None) -> None:
    """Measure each capacity, from the smallest. Run nothing else meanwhile.

    Args:
        capacities: Steps in the ring.
        out: Also write the results here, as JSON.
    """
    results = {}
    for capacity in sorted(capacities):  # the peak only ever rises
        results[capacity] = _measure(capacity)
        print(f"{capacity:>11,}", *(f"{k} {v:.2f}" for k, v in results[capacity].items()), sep="  ")
    if out:
        out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    tyro.cli(main)

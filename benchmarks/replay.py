"""The memory and the sampling time of Atari replay on the host: python -m benchmarks.replay"""

import copy
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import tyro

from benchmarks.timing import write_json
from experiments.dqn_atari import DEFAULTS
from jaxrl.core import State
from jaxrl.data.buffer import Cursor, ReplayState
from jaxrl.data.host import HostReplay
from jaxrl.envs import ids
from jaxrl.envs.make import find_spec, make_pool, stack_depths
from jaxrl.envs.transforms import Transform
from jaxrl.runs.checkpoints import Checkpoints, Record
from jaxrl.runs.replay_files import SavedReplay
from jaxrl.runs.trees import by_path
from jaxrl.training.actors import Actor

BATCH = 1, 32


class Full(NamedTuple):
    """A buffer on the host that has wrapped."""

    buffer: HostReplay
    state: ReplayState
    cursor: Cursor
    newest: int


def resident_gb(field: str) -> float:
    """VmRSS is the process's resident memory now, and VmHWM its peak."""
    line = next(
        x for x in Path("/proc/self/status").read_text().splitlines() if x.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e9


def _prepare(capacity: int) -> Callable[[], Full]:
    """What fills dqn_atari's buffer to its end and beyond, with one real rollout of Pong."""
    replay = replace(DEFAULTS.agent.replay, capacity=capacity)
    config = ids.resolve(replace(DEFAULTS, agent=replace(DEFAULTS.agent, replay=replay)))
    spec, key = find_spec(config, config.num_envs), jax.random.key(0)
    agent = config.agent.build(spec)
    policy = jax.jit(agent.init)(key).policy
    actor = Actor(agent, make_pool(config, range(spec.num_envs)), Transform(), policy, key)
    rollout, info = jax.device_get(actor.collect(policy))

    def fill() -> Full:
        buffer = HostReplay(rollout, stack_depths(config, spec), replay, agent.plan.window)
        state, newest, length = buffer.init(), -1, agent.plan.rollout_length
        while newest < buffer.length:
            cursor = buffer.cursor(newest, False, length)
            state, newest = buffer.add(state, cursor, rollout, info.reset), cursor.head + length
        return Full(buffer, state, cursor, newest)

    return fill


def _memory(fill: Callable[[], Full]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may itself be memory
        checkpoints, weights = Checkpoints(Path(folder)), State(np.ones(1), ())
        checkpoints.save(Record(), weights)
        before = resident_gb("VmRSS")
        _, state, _, newest = fill()
        full = resident_gb("VmRSS")
        saved = SavedReplay(by_path(state.columns), newest, {"p": state.priorities.weights})
        checkpoints.save(Record(1), weights, saved)
        peak = resident_gb("VmHWM")
    return {"full_gb": full - before, "saving_gb": peak - before, "process_gb": peak}


def _samplers(full: Full) -> dict[str, Callable[[], None]]:
    (buffer, state, cursor, _), rng = full, np.random.default_rng(0)
    plain = copy.copy(buffer)
    plain.config = replace(buffer.config, prioritised=False)

    def uniform() -> None:
        plain.gather(state, plain.sample(state, cursor, BATCH, rng, 0.5))

    def prioritised() -> None:
        sample = buffer.sample(state, cursor, BATCH, rng, 0.5)
        buffer.gather(state, sample)
        buffer.reprioritise(state, cursor, sample, rng.random(BATCH))

    return {"uniform_ms": uniform, "prioritised_ms": prioritised}


def main(capacities: tuple[int, ...] = (100_000, 1_000_000), out: Path | None = None) -> None:
    """Measure each capacity. Run nothing else meanwhile.

    Args:
        capacities: Steps in the buffer.
        out: Also write the results here, as JSON.
    """
    fills = {size: _prepare(size) for size in sorted(capacities)}  # the peak only ever rises
    results = {size: _memory(fill) for size, fill in fills.items()}
    samplers = {
        (size, name): sample
        for size, fill in fills.items()
        for name, sample in _samplers(fill()).items()
    }
    # In turns, so that a drift in the machine's speed reaches all alike.
    turns = [[timeit.timeit(sample, number=20) for sample in samplers.values()] for _ in range(50)]
    for (size, name), seconds in zip(samplers, np.median(turns, axis=0), strict=True):
        results[size][name] = 1e3 * seconds / 20
    for size, figures in results.items():
        print(f"{size:>11,}", *(f"{k} {v:.2f}" for k, v in figures.items()), sep="  ")
    if out:
        write_json(out, results)


if __name__ == "__main__":
    tyro.cli(main)

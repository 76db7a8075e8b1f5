"""Training speed beside Stable-Baselines3 and SBX: python -m benchmarks.throughput"""

import importlib.util
import json
import multiprocessing
import os
import platform
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import tyro

from benchmarks.rows import ROWS

PEERS = {"sb3": "stable_baselines3", "sbx": "sbx"}
PACKAGES = ["jax", "envpool", "torch", "stable-baselines3", "sbx-rl"]


@dataclass(frozen=True)
class Timing:
    steps_per_second: float  # the median interval's
    slowest: float
    fastest: float
    start_up_seconds: float  # imports, set-up and compilation: all time not spent at that rate
    threads: int


def _measure(library: str, row_name: str, intervals: int, threads: int) -> Timing:
    """Runs in a new process. The first interval warms up and is not counted."""
    began, row = time.perf_counter(), ROWS[row_name]
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # errors travel as exceptions
    if library == "jaxrl":
        from benchmarks import time_jaxrl

        ends, rollouts = time_jaxrl.interval_ends(row, intervals + 1, threads), row.jaxrl_rollouts
    else:
        from benchmarks import time_peers

        ends = time_peers.interval_ends(PEERS[library], row, intervals + 1, threads)
        rollouts = row.peer_rollouts
    steps = rollouts * row.rollout_size
    rates = [steps / (end - start) for start, end in pairwise(ends)]
    rate = statistics.median(rates)
    start_up = time.perf_counter() - began - (ends[-1] - ends[0]) - steps / rate
    return Timing(rate, min(rates), max(rates), start_up, threads)


def _time_row(row_name: str, libraries: list[str], intervals: int) -> dict[str, Timing]:
    """On small networks, each library gets its better of one thread and one per CPU."""
    cpus = len(os.sched_getaffinity(0))
    choices = {cpus} if ROWS[row_name].pixels else {1, cpus}
    timings = {}
    for library in libraries:
        tries = []
        for threads in choices:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                tries.append(
                    process.submit(_measure, library, row_name, intervals, threads).result()
                )
        best = timings[library] = max(tries, key=lambda timing: timing.steps_per_second)
        print(
            f"{row_name:20} {library:6} {best.steps_per_second:9,.0f} steps/s "
            f"({best.slowest:,.0f} to {best.fastest:,.0f}), start-up {best.start_up_seconds:.0f} s",
            flush=True,
        )
    return timings


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    peers: tuple[str, ...] = tuple(PEERS),
    intervals: int = 5,
    out: Path | None = None,
) -> None:
    """Time each library on each row, one process at a time. Run nothing else meanwhile.

    Args:
        rows: Which rows to time.
        peers: Which peers to time beside jaxrl.
        intervals: Timed intervals of a few seconds each, after one of warm-up.
        out: Also write the results here, as JSON.
    """
    problem = None
    if unknown := {*rows} - {*ROWS} | {*peers} - {*PEERS}:
        problem = f"Unknown: {', '.join(unknown)}. Rows: {', '.join(ROWS)}. Peers: sb3, sbx."
    elif not all(importlib.util.find_spec(PEERS[peer]) for peer in peers):
        problem = 'The peers need the bench extra. In the checkout: pip install ".[bench]"'
    elif intervals < 1:
        problem = "--intervals must be at least 1."
    if problem:
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(2)

    results: dict[str, Any] = {}
    for name in rows:
        rivals = peers if ROWS[name].peer_rollouts else ()
        timings = _time_row(name, ["jaxrl", *rivals], intervals)
        results[name] = {library: asdict(timing) for library, timing in timings.items()}
        if rivals:
            faster_peer = max(timings[peer].steps_per_second for peer in rivals)
            ratio = results[name]["ratio"] = timings["jaxrl"].steps_per_second / faster_peer
            print(f"{name:20} {ratio:.2f}x the faster peer\n", flush=True)
    if out:
        versions = {p: found.version for p in PACKAGES for found in metadata.distributions(name=p)}
        machine = {"cpus": len(os.sched_getaffinity(0)), "python": platform.python_version()}
        out.write_text(
            json.dumps(machine | {"versions": versions, "rows": results}, indent=2) + "\n"
        )


if __name__ == "__main__":
    tyro.cli(main)

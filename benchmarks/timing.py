"""Times one library on one row, in a process of its own."""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from benchmarks.rows import Row

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    steps_per_second: float  # the median interval's, over all seeds
    slowest: float
    fastest: float
    compile_seconds: float  # XLA's, with an empty cache
    start_up_seconds: float  # imports, set-up and compilation: all time not spent at that rate
    peak_memory_gb: float  # the host's
    threads: int
    collect_share: float | None  # jaxrl's; the rest is learning

    def __str__(self) -> str:
        return (
            f"{self.steps_per_second:9,.0f} steps/s ({self.slowest:,.0f} to {self.fastest:,.0f}), "
            f"compiling {self.compile_seconds:.0f} s of {self.start_up_seconds:.0f} s start-up, "
            f"{self.peak_memory_gb:.1f} GB"
        )


def apart(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """In a new process, with its own threads, peak memory and hold on an accelerator."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments, **options).result()


def time_library(
    library: str, row: Row, intervals: int, threads: int, seeds: int = 1, **settings: Any
) -> Timing:
    """The first interval warms up and is not counted. `settings` are more of jaxrl's flags."""
    began, compiling, share = time.perf_counter(), [], None
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # errors travel as exceptions

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            compiling.append(duration_secs)

    if library != "sb3":  # whose memory should not count JAX's
        import jax

        jax.monitoring.register_event_duration_secs_listener(listen)
    if library == "jaxrl":
        from benchmarks import time_jaxrl

        interval = row.jaxrl_rollouts * row.rollout_size
        with tempfile.TemporaryDirectory() as scratch:
            if row.agent == "bc":
                paused = time.perf_counter()
                settings["demonstrations"] = apart(time_jaxrl.record_random_play, row.env, scratch)
                began += time.perf_counter() - paused
            jax.config.update("jax_compilation_cache_dir", f"{scratch}/cache")
            config = time_jaxrl.config_for(row, xla_threads=threads, **settings)
            log = time_jaxrl.log_of(config, interval, intervals + 1, seeds)
        ends, steps = [line["seconds"] for line in log], interval * seeds
        share = statistics.median(line["collect_share"] for line in log[1:])
    else:
        from benchmarks import time_peers

        ends = time_peers.interval_ends(row.peers[library], row, intervals + 1, threads)
        steps = row.peer_rollouts * row.rollout_size
    rates = [steps / (end - start) for start, end in pairwise(ends)]
    rate = statistics.median(rates)
    start_up = time.perf_counter() - began - (ends[-1] - ends[0]) - steps / rate
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return Timing(rate, min(rates), max(rates), sum(compiling), start_up, peak, threads, share)

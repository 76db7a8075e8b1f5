"""Training speed beside the peers and the limit: python -m benchmarks.throughput"""

import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro

from benchmarks.rows import ROWS, Row
from benchmarks.timing import Timing, apart, time_library

PEERS = "sb3", "sbx"
SWEEPS = "envs", "actors", "devices", "seeds"
PACKAGES = ["jax", "envpool", "torch", "stable-baselines3", "sb3-contrib", "sbx-rl"]


def _machine() -> dict[str, Any]:
    import jax

    from benchmarks.limit import product_rates
    from jaxrl.machine import available_cpus
    from jaxrl.training.devices import describe_device

    return {
        "device": describe_device(jax.devices()[0]),
        "devices": jax.local_device_count(),
        "cpus": available_cpus(),
        "python": platform.python_version(),
        "versions": {p: x.version for p in PACKAGES for x in metadata.distributions(name=p)},
        "product_flops_per_second": product_rates(),
    }


def _limit(row: Row) -> dict[str, float]:
    """The rate of products is taken anew for each row, since a shared machine drifts."""
    from benchmarks.limit import bare_cost, product_rates

    (bare, flops), products = apart(bare_cost, row), max(apart(product_rates).values())
    return {
        "steps_per_second": 1 / (1 / bare + flops / products),
        "bare_steps_per_second": bare,
        "flops_per_step": flops,
        "product_flops_per_second": products,
    }


def _time_row(name: str, peers: list[str], intervals: int, machine: dict[str, Any]) -> Any:
    """With small networks on a CPU, each library gets its better of one thread and all."""
    row, cpus = ROWS[name], machine["cpus"]
    choices = {1, cpus} if machine["device"] == "cpu" and not row.pixels else {cpus}
    timings: dict[str, Timing] = {}
    for library in "jaxrl", *peers:
        tries = [apart(time_library, library, row, intervals, threads) for threads in choices]
        timings[library] = max(tries, key=lambda timing: timing.steps_per_second)
        print(f"{name:20} {library:6} {timings[library]}", flush=True)
    limit, ours = _limit(row), timings["jaxrl"]
    collecting = ours.collect_share or 0.0
    stepping = min(ours.steps_per_second / limit["bare_steps_per_second"], collecting)
    split = {"environment": stepping, "acting": collecting - stepping, "learning": 1 - collecting}
    shares = {"of_limit": ours.steps_per_second / limit["steps_per_second"]}
    if peers:
        shares["ratio"] = ours.steps_per_second / max(timings[x].steps_per_second for x in peers)
    print(
        f"{name:20} limit  {limit['steps_per_second']:9,.0f} steps/s: bare stepping "
        f"{limit['bare_steps_per_second']:,.0f}/s, and {limit['flops_per_step'] / 1e6:,.2f} MFLOP "
        f"a step at {limit['product_flops_per_second'] / 1e9:,.0f} GFLOP/s\n"
        f"{name:20} {shares['of_limit']:.0%} of the limit"
        + (f", {shares['ratio']:.2f}x the faster peer; " if peers else "; ")
        + ", ".join(f"{part} {share:.0%}" for part, share in split.items()),
        end="\n\n",
        flush=True,
    )
    return {x: asdict(timings[x]) for x in timings} | {"limit": limit, "split": split} | shares


def _points(sweep: str, machine: dict[str, Any]) -> Iterator[tuple[int, Row, dict[str, Any]]]:
    """Each value, with its row and jaxrl's settings. The work for a step stays the same."""
    cpu, cpus = machine["device"] == "cpu", machine["cpus"]
    row = ROWS["ppo-halfcheetah-64"]
    if not cpu:
        row = replace(ROWS["ppo-pong"], num_envs=128, rollout_length=32, batch_size=1024)
    if sweep == "envs":
        for count in (4, 16, 64, 256) if cpu else (32, 128, 512):
            length = row.rollout_size // count
            yield (
                count,
                replace(row, num_envs=count, rollout_length=length),
                {"threads": 1 if cpu else cpus},
            )
    elif sweep == "actors":
        for count in 1, 2, 4:
            yield count, row, {"threads": cpus, "actors": count, "lag": 1}
    elif sweep == "devices":
        for count in 1, 2, 4, 8:
            if count <= (cpus if cpu else machine["devices"]):
                yield count, row, {"threads": cpus, "devices": count}
    else:
        for count in 1, 8:
            yield count, ROWS["ppo-cartpole"], {"threads": 1, "seeds": count}


def _time_sweep(sweep: str, intervals: int, machine: dict[str, Any]) -> dict[int, Any]:
    results = {}
    for value, row, settings in _points(sweep, machine):
        simulated = sweep == "devices" and machine["device"] == "cpu"
        with patch.dict(os.environ, {"JAX_NUM_CPU_DEVICES": str(value)} if simulated else {}):
            timing = apart(time_library, "jaxrl", row, intervals, **settings)
        print(f"{row.env:15} {value:3} {sweep:7} {timing}", flush=True)
        results[value] = asdict(timing) | {"env": row.env}
    return results


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    peers: tuple[str, ...] = PEERS,
    sweeps: tuple[str, ...] = SWEEPS,
    intervals: int = 3,
    out: Path = Path("runs/throughput.json"),
) -> None:
    """Time each library on each row, one process at a time. Run nothing else meanwhile.

    Args:
        rows: Which rows to time.
        peers: Which peers to time beside jaxrl. Give the flag alone for none.
        sweeps: What to vary, for jaxrl alone.
        intervals: Timed intervals of a few seconds each, after one of warm-up.
        out: The results as JSON, written after each row. The plot goes beside it.
    """
    problem = None
    if unknown := {*rows} - {*ROWS} | {*peers} - {*PEERS} | {*sweeps} - {*SWEEPS}:
        problem = (
            f"Unknown: {', '.join(unknown)}. Rows: {', '.join(ROWS)}. Peers: {', '.join(PEERS)}. "
            f"Sweeps: {', '.join(SWEEPS)}."
        )
    elif not all(
        importlib.util.find_spec(module)
        for name in rows
        for peer, module in ROWS[name].peers.items()
        if peer in peers
    ):
        problem = 'The peers need the bench extra. In the checkout: pip install ".[bench]"'
    elif intervals < 1:
        problem = "--intervals must be at least 1."
    if problem:
        print(f"error: {problem}", file=sys.stderr)
        sys.exit(2)

    machine = apart(_machine)
    results: dict[str, Any] = machine | {"rows": {}, "sweeps": {}}
    rates = machine["product_flops_per_second"]
    print(f"{machine['device']}, {machine['cpus']} CPUs. Float32 products in GFLOP/s:", end=" ")
    print(*(f"{library} {rate / 1e9:,.0f}" for library, rate in rates.items()), sep=", ")

    def write() -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(results, indent=2) + "\n")

    write()
    for name in rows:
        rivals = [peer for peer in ROWS[name].peers if peer in peers]
        results["rows"][name] = _time_row(name, rivals, intervals, machine)
        write()
    for sweep in sweeps:
        results["sweeps"][sweep] = _time_sweep(sweep, intervals, machine)
        write()
    if importlib.util.find_spec("matplotlib"):  # the offline bundle has none
        from benchmarks.plots import draw_throughput

        print(draw_throughput(out))


if __name__ == "__main__":
    tyro.cli(main)

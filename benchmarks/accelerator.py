"""The accelerator's tests and benchmarks within ten minutes: python -m benchmarks.accelerator"""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import tyro

from jaxrl.runs.logs import read_episodes

GRACE_SECONDS = 15  # for a step that is told to stop


def _run(seconds: float, *arguments: object) -> int | None:
    """The module's exit status, or None if its time ran out."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main(out: Path = Path("runs/accelerator"), minutes: float = 10.0) -> None:
    """Run the tests, train Pong for a fifth of the time, and time every row and sweep.

    Args:
        out: A new folder for the results.
        minutes: For everything. What has been measured by then is kept.
    """
    if (out / "pong").exists():
        print(f"error: {out} holds earlier results. Choose another --out.", file=sys.stderr)
        sys.exit(2)
    began, seconds = time.monotonic(), 60 * minutes
    tests = "tests/test_accelerators.py", "-k", "not export"
    statuses = {"tests": _run(seconds / 4, "pytest", "-q", "-n", 0, *tests)}

    flags = "--env", "Pong", "--actors", 2, "--lag", 1, "--run-dir", out / "pong"
    statuses["Pong"] = _run(seconds / 5, "experiments.ppo_atari", *flags) or 0
    if (out / "pong/episodes.csv").exists() and len(games := read_episodes(out / "pong")[-20:]):
        print(f"Pong: {games['return'].mean():+.1f} at step {games['step'][-1]:,.0f}", flush=True)

    peers = ["sb3", "sbx"] if importlib.util.find_spec("sbx") else []
    left = seconds - GRACE_SECONDS - (time.monotonic() - began)
    options = "--intervals", 2, "--out", out / "throughput.json", "--peers", *peers
    statuses["throughput"] = _run(left, "benchmarks.throughput", *options)
    for step, status in statuses.items():
        print(f"{step}: {'out of time' if status is None else 'failed' if status else 'done'}")
    sys.exit(any(status != 0 for status in statuses.values()))


if __name__ == "__main__":
    tyro.cli(main)

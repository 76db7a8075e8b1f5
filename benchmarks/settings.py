"""Many learning rates in one program, against a command for each: python -m benchmarks.settings"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import tyro

from benchmarks.timing import write_json
from jaxrl.runs.logs import read_episodes
from jaxrl.testing.trial import saved_state

PROGRAM = sys.executable, "-m", "experiments.ppo_control"


def _timed(flags: list[str], cache: Path) -> tuple[float, int]:
    """The seconds of a whole command, and how often it compiled the iterations."""
    variables = {"JAX_LOG_COMPILES": "1", "JAX_COMPILATION_CACHE_DIR": str(cache)}
    began = time.monotonic()
    done = subprocess.run(
        [*PROGRAM, *flags], env=os.environ | variables, capture_output=True, text=True, check=True
    )
    return time.monotonic() - began, done.stderr.count("Compiling jit(iterations)")


def _largest_difference(one: Path, other: Path) -> float:
    pairs = zip(*(jax.tree.leaves(saved_state(x).policy.agent) for x in (one, other)), strict=True)
    return max(float(np.abs(x - y).max()) for x, y in pairs)


def main(count: int = 32, steps: int = 50_000, out: Path | None = None) -> None:
    """Train PPO on gymnax's CartPole with rates from 1e-5 to 1e-2, together and one by one.

    Args:
        count: Learning rates.
        steps: Of each run.
        out: A JSON file for the result.
    """
    rates = np.geomspace(1e-5, 1e-2, count).tolist()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def flags(kind: str, rate: float) -> list[str]:
            own = f"--agent.learning-rate={rate}", f"--run-dir={folder / kind / str(rate)}"
            return ["--env=gymnax/CartPole-v1", f"--total-steps={steps}", *own]

        joined = [word for rate in rates for word in ("--and", *flags("together", rate))][1:]
        together, compilations = _timed(joined, folder / "cache")
        apart = [_timed(flags("apart", rate), folder / "cache") for rate in rates]
        pairs = [[folder / kind / str(rate) for kind in ("together", "apart")] for rate in rates]
        result = {
            "steps": steps,
            "seconds": {"together": together, "apart": sum(x for x, _ in apart)},
            "compilations": {"together": compilations, "apart": sum(x for _, x in apart)},
            "rates": rates,
            "last_returns": [[read_episodes(x)["return"][-20:].mean() for x in p] for p in pairs],
            "largest_policy_differences": [_largest_difference(*pair) for pair in pairs],
        }
    print(json.dumps(result))
    if out:
        write_json(out, result)


if __name__ == "__main__":
    tyro.cli(main)

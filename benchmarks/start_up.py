"""The Pong command's start-up, and its memory over time: python -m benchmarks.start_up"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks.timing import write_json

IMPORTS = "import chex, envpool, flax.linen, jax, optax, orbax.checkpoint, tensorboardX, tyro"
# The command itself. At each rollout it reports its peak memory in kB, and resets that peak, which
# would otherwise hide growth below the start-up's.
COMMAND = """
import runpy
from pathlib import Path
from jaxrl.training.actors import ActorGroup

def collect(crew, policy, collect=ActorGroup.collect):
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(peak, file=out, flush=True)
    Path("/proc/self/clear_refs").write_text("5")
    return collect(crew, policy)

out, ActorGroup.collect = open(1, "w"), collect
runpy.run_module("experiments.ppo_atari", run_name="__main__")
"""


def _lines(code: str, count: int, *flags: object) -> tuple[float, list[str]]:
    """The seconds until a new process has printed `count` lines, and those lines."""
    with tempfile.TemporaryDirectory() as run_dir:
        command = [sys.executable, "-c", code, "--run-dir", run_dir, *map(str, flags)]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            lines = [process.stdout.readline() for _ in range(count)]
            seconds = time.perf_counter() - began
            process.kill()
    if not all(lines):
        sys.exit("error: the command ended early; its output says why.")
    return seconds, lines


def main(tries: int = 5, rollouts: int = 5, out: Path = Path("runs/start_up.json")) -> None:
    """Time the first step beside the imports, in turns. Run nothing else meanwhile.

    Args:
        tries: Of each, after one that warms the caches.
        rollouts: The peak memory is that of this many, early and late in ten times as many.
        out: The results as JSON.
    """
    turns = [
        (_lines(f"{IMPORTS}; print(flush=True)", 1)[0], _lines(COMMAND, 1)[0])
        for _ in range(tries + 1)
    ]
    imports, first_step = map(statistics.median, zip(*turns[1:], strict=True))
    _, lines = _lines(COMMAND, 10 * rollouts + 2, "--checkpoint-every", 4096)
    peaks = [int(line) * 1024 / 1e9 for line in lines[2:]]  # the first two include compiling
    results = {
        "python": sys.version.split()[0],
        "import_seconds": imports,
        "first_step_seconds": first_step,
        "peak_memory_gb": {"early": max(peaks[:rollouts]), "late": max(peaks[-rollouts:])},
    }
    write_json(out, results)
    print(out.read_text())


if __name__ == "__main__":
    tyro.cli(main)

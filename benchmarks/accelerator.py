"""The accelerator's tests and benchmarks within ten minutes: python -m benchmarks.accelerator"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro

from benchmarks.timing import write_json
from jaxrl.compare.curves import moving_average
from jaxrl.runs.logs import read_episodes


class Case(NamedTuple):
    weight: int  # of its share of the time
    line: str  # an experiment and its flags
    branches: bool = False  # keep the branches and loops at which a GPU waits for the host


_PONG = "ppo_atari --env Pong"
_DQN = "dqn_atari --env Pong --agent.replay.steps-per-update 4 --agent.replay.batch-size 32"
_SAC = (
    "sac_control --env HalfCheetah --agent.replay.steps-per-update 1 --agent.replay.batch-size 256"
)
_JAX = "ppo_control --backend jax --env benchmarks.point_mass:PointMass"
_PRESET = "--preset accelerator"
CASES = {
    "pong": Case(130, f"{_PONG} {_PRESET}"),
    "pong-one-pool": Case(40, f"{_PONG} {_PRESET} --no-half-pools"),
    "pong-from-python": Case(40, f"{_PONG} {_PRESET} --no-compile-rollout"),
    "pong-plain": Case(35, _PONG),
    "dqn": Case(45, f"{_DQN} {_PRESET}"),
    "dqn-plain": Case(45, f"{_DQN} --replay-on host", branches=True),
    "sac": Case(35, f"{_SAC} {_PRESET}"),
    "sac-plain": Case(35, f"{_SAC} --replay-on host", branches=True),
    "jax": Case(30, f"{_JAX} {_PRESET}"),
    "jax-plain": Case(30, _JAX, branches=True),
}
GAMES = 20  # in a mean return
WITH_BRANCHES = """
import runpy, sys
from jaxrl.ops import switch
switch.on_gpu = lambda: False
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
BARE_PONG = """
import sys, time, numpy, jaxrl
from pathlib import Path
from jaxrl.envs import ids, make
pool = make.make_pool(ids.resolve(jaxrl.Task(env="Pong")), range(128))
pool.reset()
began, steps = time.monotonic(), 0
while (seconds := time.monotonic() - began) < 3:
    steps += len(pool.step(numpy.zeros(128, "i")).reward)
Path(sys.argv[1]).write_text(str(steps / seconds))
"""


def _python(seconds: float, log: Path, *arguments: object) -> int | None:
    """Runs Python, and gives its exit status, or None if it was killed when its time ran out."""
    command = [sys.executable, *map(str, arguments)]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _train(case: Case, seconds: float, run_dir: Path) -> dict[str, Any]:
    """Trains for so long, start-up included, and reads the speed and the score from the logs."""
    module, *flags = f"experiments.{case.line}".split()
    flags += "--total-steps", "1e10", "--schedule-steps", "1e7", "--log-every", "2000"
    start = ("-c", WITH_BRANCHES, module) if case.branches else ("-m", module)
    status = _python(seconds, run_dir.with_suffix(".log"), *start, *flags, "--run-dir", run_dir)
    if status is not None:
        return {"problem": f"it failed; see {run_dir}.log"}
    metrics = run_dir / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    rows = [row for row in map(json.loads, lines) if row.get("updates") != 0]
    if len(rows) < 2:  # the first includes compilation
        return {"problem": "it was too slow to be timed"}
    first, last, games = rows[0], rows[-1], read_episodes(run_dir)
    rate = (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])
    result = {"steps_per_second": rate, "steps": last["step"], "training_seconds": last["seconds"]}
    if len(games) >= GAMES:
        means = moving_average(games["return"], GAMES)[GAMES - 1 :]
        result["mean_return"] = float(means[-1])
        if "Pong" in flags and (means >= 18).any():
            result["seconds_to_18"] = float(games["seconds"][GAMES - 1 + np.argmax(means >= 18)])
    return result


def main(
    out: Path = Path("runs/accelerator"), minutes: float = 10.0, cases: tuple[str, ...] = (*CASES,)
) -> None:
    """Run the tests that need an accelerator, and train with and without what is tuned for one.

    Args:
        out: A new folder for results.json, and for each case's run and output.
        minutes: For everything.
        cases: Which to run. They share the time.
    """
    if out.exists() or not {*cases} <= {*CASES}:
        print(f"error: Choose a new --out, and --cases of: {' '.join(CASES)}.", file=sys.stderr)
        sys.exit(2)
    out.mkdir(parents=True)
    seconds, results = 60 * minutes, dict[str, dict[str, Any]]()
    end = time.monotonic() + 0.98 * seconds

    def report(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        write_json(out / "results.json", results)
        shown = (f"{k} {v:,.1f}" if isinstance(v, float) else f"{k} {v}" for k, v in result.items())
        print(f"{name}: {', '.join(shown)}", flush=True)

    tests = "-m", "pytest", "-q", "-n", 0, "tests/test_accelerators.py", "-k", "an_accelerator"
    status, log = _python(seconds / 5, out / "tests.log", *tests), out / "tests.log"
    passed = {"summary": log.read_text().strip().rpartition("\n")[2]}
    report(
        "tests", passed if status == 0 else {"problem": f"they failed or were too slow; see {log}"}
    )

    _python(seconds / 10, out / "bare.log", "-c", BARE_PONG, rate := out / "bare.txt")
    bare = float(rate.read_text()) if rate.exists() else None
    report("bare-pong", {"steps_per_second": bare} if bare else {"problem": f"see {out}/bare.log"})

    for done, name in enumerate(cases):
        share = CASES[name].weight / sum(CASES[x].weight for x in cases[done:])
        result = _train(CASES[name], share * (end - time.monotonic()), out / name)
        if bare and name.startswith("pong") and "problem" not in result:
            result["percent_of_bare"] = 100 * result["steps_per_second"] / bare
        report(name, result)
    sys.exit(any("problem" in result for result in results.values()))


if __name__ == "__main__":
    tyro.cli(main)

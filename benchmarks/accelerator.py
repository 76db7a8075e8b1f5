"""The accelerator's tests and benchmarks within eight minutes: python -m benchmarks.accelerator

A speed counts only from a run that learned, since a broken rollout is as fast as a sound one.
"""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tyro

from benchmarks.timing import software, write_json
from jaxrl.compare.curves import moving_average
from jaxrl.runs.folder import read_manifest
from jaxrl.runs.logs import read_episodes

Result: TypeAlias = dict[str, Any]

MINUTES = 8.0
GAMES = 20  # in a mean return
TIMED_SECONDS = 10  # of training, at least
POLL_SECONDS = 0.5
TEST_SECONDS, BARE_SECONDS = 90, 20


class Case(NamedTuple):
    line: str  # an experiment and its flags
    score: float  # far above random play's. Reaching it shows that the run learns
    steps: int  # by which it must be reached: twice what a CPU has needed, or more
    seconds: float  # at most, with start-up and compilation
    until: float | None = None  # a higher score to go on to, while the steps and seconds last
    branches: bool = False  # leave out the forms in jaxrl/ops that are for a GPU


_PRESET = "--preset accelerator"
_PONG = Case(f"ppo_atari --env Pong {_PRESET}", 0, 1_000_000, 90)
_DQN = Case("dqn_atari --env Pong --schedule-steps 1e6", -15, 200_000, 100)
_SAC = Case(f"sac_control --env HalfCheetah {_PRESET}", 1000, 200_000, 70)
_JAX = Case(
    f"ppo_control --backend jax --env benchmarks.point_mass:PointMass {_PRESET}", -20, 10**6, 50
)
# The first four always have time. The others get what those leave.
CASES = {
    "pong": _PONG._replace(seconds=130, until=18),
    "dqn": _DQN,
    "sac": _SAC,
    "jax": _JAX,
    "pong-one-pool": _PONG._replace(line=f"{_PONG.line} --no-half-pools"),
    "pong-from-python": _PONG._replace(line=f"{_PONG.line} --no-compile-rollout"),
    "pong-plain": _PONG._replace(line="ppo_atari --env Pong"),
    "dqn-plain": _DQN._replace(line=f"{_DQN.line} --replay-on host", branches=True),
    "sac-plain": _SAC._replace(line=f"{_SAC.line} --replay-on host", branches=True),
    "jax-plain": _JAX._replace(branches=True),
}
# The tests mostly compile, so they run side by side. A TPU serves only one process.
WORKERS = 0 if find_spec("libtpu") else 3
TESTS = f"-m pytest -q -n {WORKERS} tests/test_accelerators.py -k an_accelerator".split()
WITH_BRANCHES = """
import runpy, sys
from jaxrl.ops import switch
switch.on_gpu = lambda: False
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
BARE_PONG = """
import time, numpy, jaxrl
from jaxrl.envs import ids, make
pool = make.make_pool(ids.resolve(jaxrl.Task(env="Pong")), range(128))
pool.reset()
began, steps = time.monotonic(), 0
while (seconds := time.monotonic() - began) < 3:
    steps += len(pool.step(numpy.zeros(128, "i")).reward)
print("Steps a second:", steps / seconds)
"""


def _python(
    arguments: Sequence[str], seconds: float, log: Path, done: Callable[[], bool] = bool
) -> int | None:
    """Runs Python, and gives its exit status, or None if it was ended by `done` or by the clock."""
    end, command = time.monotonic() + seconds, [sys.executable, *arguments]
    with (
        log.open("a") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            while time.monotonic() < end and not done():
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(POLL_SECONDS)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2]


def measure(case: Case, run_dir: Path) -> Result:
    """What a run's logs show so far. It has a speed only once it has learned, or else a problem."""
    metrics = run_dir / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    rows = [row for row in map(json.loads, lines) if row.get("updates") != 0]
    if len(rows) < 2:  # the first includes compilation
        return {"problem": "it was too slow to be timed", "steps": 0}
    first, last, games = rows[0], rows[-1], read_episodes(run_dir)
    means = moving_average(games["return"], GAMES)[GAMES - 1 :]
    result = {"steps": last["step"], "mean_return": float(means[-1]) if len(means) else None}
    games = games[GAMES - 1 :]
    if not (means[games["step"] <= case.steps] >= case.score).any():
        late = last["step"] >= case.steps
        problem = "it did not learn" if late else "it was too slow to show that it learns"
        return result | {"problem": f"{problem}: {case.score:g} is due by step {case.steps:,}"}
    result["timed_seconds"] = seconds = last["seconds"] - first["seconds"]
    result["steps_per_second"] = (last["step"] - first["step"]) / seconds
    if case.until is not None and len(reached := np.flatnonzero(means >= case.until)):
        result[f"seconds_to_{case.until:g}"] = float(games["seconds"][reached[0]])
    return result


def train(case: Case, seconds: float, log: Path) -> Result:
    """Trains until the run has learned and is timed, or has used its steps or its seconds."""
    module, *flags = f"experiments.{case.line}".split()
    start = ("-c", WITH_BRANCHES, module) if case.branches else ("-m", module)
    with tempfile.TemporaryDirectory() as folder:

        def done() -> bool:
            result = measure(case, Path(folder))
            spent = result["steps"] >= case.steps
            if "problem" in result:
                return bool(spent)
            arrived = case.until is None or result["mean_return"] >= case.until
            return bool(result["timed_seconds"] >= TIMED_SECONDS and (arrived or spent))

        endless = "--total-steps", "1e10", "--schedule-steps", "1e7", "--log-every", "2000"
        if _python([*start, *endless, *flags, "--run-dir", folder], seconds, log, done) is not None:
            return {"problem": f"it failed: {_last_line(log)}"}
        result = measure(case, Path(folder))
        return result | ({"device": read_manifest(Path(folder)).device} if result["steps"] else {})


def _test(seconds: float, log: Path) -> Result:
    status = _python(TESTS, seconds, log)
    if status == 0:
        return {"summary": _last_line(log)}
    return {"problem": _last_line(log) if status else "they were too slow"}


def _step_bare_pong(seconds: float, log: Path) -> Result:
    if _python(["-c", BARE_PONG], seconds, log) == 0:
        return {
            "steps_per_second": float(re.findall(r"Steps a second: (\S+)", log.read_text())[-1])
        }
    return {"problem": f"it failed or was too slow: {_last_line(log)}"}


def main(
    out: Path = Path("runs"), minutes: float = MINUTES, cases: tuple[str, ...] = (*CASES,)
) -> None:
    """Show that Pong learns, run the tests that need an accelerator, and time the other cases.

    A case fails, and the command exits with 1, if its steps or seconds run out before it reaches
    its score. Pong goes on to +18, and reports the seconds to that. Any time left goes to the
    cases with a suffix, which each turn off some of what is done for a GPU.

    Args:
        out: The folder for accelerator-N.json and accelerator-N.log, with the first unused N.
        minutes: For everything. Each part's limit grows with it.
        cases: Which to run, in this order.
    """
    if not (cases and {*cases} <= {*CASES} and minutes > 0):
        print(f"error: Give --minutes over 0, and --cases of: {' '.join(CASES)}.", file=sys.stderr)
        sys.exit(2)
    out.mkdir(parents=True, exist_ok=True)
    stems = (f"accelerator-{n}" for n in itertools.count(1))
    stem = next(x for x in stems if not any(out.glob(f"{x}.*")))
    log, end, results = out / f"{stem}.log", time.monotonic() + 60 * minutes, dict[str, Result]()

    def run(name: str, seconds: float, part: Callable[[float, Path], Result]) -> None:
        seconds *= minutes / MINUTES
        with log.open("a") as output:
            print(f"\n== {name}", file=output)
        has_time = time.monotonic() + seconds < end
        try:
            result = part(seconds, log) if has_time else {"skipped": "for lack of time"}
        except Exception as error:  # the other parts may have no second chance
            result = {"problem": repr(error)}
        results[name] = result
        write_json(out / f"{stem}.json", software() | {"results": results})
        shown = (f"{k} {v:,.1f}" if isinstance(v, float) else f"{k} {v}" for k, v in result.items())
        print(f"{name}: {', '.join(shown)}", flush=True)

    for name in cases:
        run(name, CASES[name].seconds, partial(train, CASES[name]))
        if name == cases[0]:
            run("tests", TEST_SECONDS, _test)
            run("bare-pong", BARE_SECONDS, _step_bare_pong)
    sys.exit(any("problem" in result for result in results.values()))


if __name__ == "__main__":
    tyro.cli(main)

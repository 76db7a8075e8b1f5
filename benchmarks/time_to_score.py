"""Seconds from typing a command to a score, beside the peers: python -m benchmarks.time_to_score"""

import csv
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import tyro

from benchmarks.timing import software, write_json

EPISODES = 20  # the latest training episodes, whose mean is the score
POLL_SECONDS = 0.1

Env = Literal["CartPole-v1", "Hopper-v5", "HalfCheetah-v5", "Pong-v5"]
Peer = Literal["stable_baselines3", "sbx"]


class Goal(NamedTuple):
    experiment: str
    score: float
    seeds: tuple[int, ...] = (1, 2, 3)


GOALS: dict[Env, Goal] = {
    "CartPole-v1": Goal("ppo_control", 475),
    "Hopper-v5": Goal("ppo_control", 2000),
    "HalfCheetah-v5": Goal("ppo_control", 4000),
    "Pong-v5": Goal("ppo_atari", 18, (4,)),  # a seed that the defaults were not tuned on
}


class Outcome(NamedTuple):
    """Where a run stood when it reached the score, ran out of patience or spent its budget."""

    reached: bool
    seconds: float
    step: int
    score: float | None  # None before its first episode

    def __str__(self) -> str:
        where = f"{self.seconds:.1f} s, step {self.step:,}"
        score = "no score" if self.score is None else f"{self.score:.1f}"
        return where if self.reached else f"not reached, {score} after {where}"


def race(command: Sequence[str], goal: float, patience: float = math.inf) -> Outcome:
    """Runs the command with a fresh --run-dir, and ends it once its episodes.csv has the score."""
    returns: deque[float] = deque(maxlen=EPISODES)
    step = rows_read = 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        log, began = Path(folder, "episodes.csv"), time.monotonic()
        process = subprocess.Popen([*command, "--run-dir", folder], stdout=output, stderr=output)
        try:
            while True:
                status, seconds = process.poll(), time.monotonic() - began
                lines = log.read_text().split("\n")[:-1] if log.exists() else []  # whole ones
                for row in csv.DictReader(lines[:1] + lines[1 + rows_read :]):
                    step, rows_read = int(row["step"]), rows_read + 1
                    returns.append(float(row["return"]))
                    if len(returns) == EPISODES and statistics.fmean(returns) >= goal:
                        return Outcome(True, seconds, step, statistics.fmean(returns))
                if status:
                    output.seek(0)
                    raise RuntimeError(f"{' '.join(command)} failed:\n{output.read()}")
                if status == 0 or seconds > patience:
                    score = statistics.fmean(returns) if returns else None
                    return Outcome(False, seconds, step, score)
                time.sleep(POLL_SECONDS)
        finally:
            process.kill()
            process.wait()


def _command(library: str, env: Env, seed: int) -> list[str]:
    own = [f"experiments.{GOALS[env].experiment}"]
    program = own if library == "jaxrl" else ["benchmarks.zoo_ppo", "--library", library]
    return [sys.executable, "-m", *program, "--env", env, "--seed", str(seed)]


def main(
    envs: tuple[Env, ...] = tuple(GOALS),
    peers: tuple[Peer, ...] = ("stable_baselines3", "sbx"),
    patience: float = math.inf,
    out: Path | None = None,
) -> None:
    """Time jaxrl's PPO with one set of settings, and the peers' with the zoo's settings, in turns.

    Args:
        envs: The tasks.
        peers: They need the bench extra.
        patience: Stop a peer after this many times jaxrl's time on the same seed.
        out: A JSON file for the results. Those that it holds of other tasks are kept.
    """
    results = json.loads(out.read_text()) if out and out.exists() else {}
    for library in "jaxrl", *peers:  # untimed, so that no library starts from a cold disk
        race(_command(library, "CartPole-v1", 0), -math.inf)
    for env in envs:
        goal, runs = GOALS[env], dict[str, list[Outcome]]()
        for seed in goal.seeds:
            for library in "jaxrl", *peers:
                limit = math.inf if library == "jaxrl" else patience * runs["jaxrl"][-1].seconds
                outcome = race(_command(library, env, seed), goal.score, limit)
                runs.setdefault(library, []).append(outcome)
                print(f"{env} to {goal.score}, seed {seed}, {library}: {outcome}", flush=True)
        found = {name: [x._asdict() for x in outcomes] for name, outcomes in runs.items()}
        results[env] = goal._asdict() | software() | {"runs": found}
        if out:
            write_json(out, results)


if __name__ == "__main__":
    tyro.cli(main)

"""Scores experiments' defaults on the learning suite: python -m benchmarks.suite

Run again, it resumes. Each task's score is scaled so that random play is 0 and its mark is 1.
"""

import itertools
import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tyro

from benchmarks.suite_tasks import TASKS, Half, Task
from benchmarks.timing import write_json
from jaxrl import load_study
from jaxrl.compare.statistics import iqm
from jaxrl.process.machine import available_cpus

Rows: TypeAlias = dict[str, dict[str, Any]]  # by environment


def _jaxrl(*words: object) -> None:
    if status := subprocess.run([sys.executable, "-m", "jaxrl", *map(str, words)]).returncode:
        sys.exit(status)  # it has said why


def _sweep(experiment: str, tasks: Sequence[Task], seeds: str, folder: Path) -> dict[str, Any]:
    """Trains and scores the tasks, and returns each one's scores by seed."""
    for (steps, flags), alike in itertools.groupby(tasks, lambda x: (x.steps, x.flags)):
        where = "--env", *(x.env for x in alike), "--seeds", seeds, "--dir", folder
        shared = "--total-steps", steps, *flags
        _jaxrl("sweep", experiment, *where, "--jobs", available_cpus(), "--", *shared)
    return load_study(folder / experiment).scores[experiment]


def score(experiment: str, tasks: Sequence[Task], flags: str, seeds: str, folder: Path) -> Rows:
    """Scores an experiment and random play in `folder`, and writes a comparison there."""
    chance = _sweep("random_agent", [x._replace(steps=1000) for x in tasks], "1", folder)
    changed = [x._replace(flags=(*x.flags, *shlex.split(flags))) for x in tasks]
    scores = _sweep(experiment, changed, seeds, folder)
    rows: Rows = {
        x.env: {"steps": x.steps, "random": chance[x.env]["1"], "mark": x.mark} for x in tasks
    }
    lines = [f"{env},{row['random']},{row['mark']}\n" for env, row in rows.items()]
    (bounds := folder / "bounds.csv").write_text("".join(["env,low,high\n", *lines]))
    _jaxrl("compare", folder / experiment, "--normalise", bounds, "--out", folder / "comparison")
    return {env: row | {"scores": scores[env]} for env, row in rows.items()}


def summary(rows: Rows) -> str:
    """The interquartile mean of all runs' scaled scores, and the task with the lowest mean."""
    scaled = {
        env: (np.array([*x["scores"].values()]) - x["random"]) / (x["mark"] - x["random"])
        for env, x in rows.items()
    }
    lowest, worst = min((statistics.fmean(x), env) for env, x in scaled.items())
    return f"interquartile mean {iqm([*scaled.values()]):.2f}, worst {lowest:.2f} on {worst}"


def main(
    experiments: tuple[str, ...] = tuple(TASKS),
    halves: tuple[Half, ...] = ("tuning", "held-out"),
    flags: str = "",
    seeds: str = "1-3",
    runs: Path = Path("runs/suite"),
) -> None:
    """Train and score each experiment on its tasks, with jaxrl sweep and jaxrl compare.

    Args:
        experiments: Which to score.
        halves: Choose settings on the tuning half alone, and score the held-out half once.
        flags: For every run, as in --flags="--agent.discount 0.995". Give them their own --runs.
        seeds: As for jaxrl sweep.
        runs: Where the run folders go. results.json there has every score so far.
    """
    if unknown := {*experiments} - {*TASKS}:
        sys.exit(f"error: The suite has no {', '.join(unknown)}. It has: {', '.join(TASKS)}.")
    out, lines = runs / "results.json", []
    results = json.loads(out.read_text()) if out.exists() else {}
    for experiment, half in itertools.product(experiments, halves):
        rows = score(experiment, TASKS[experiment][half], flags, seeds, runs / experiment / half)
        results.setdefault(experiment, {})[half] = rows
        write_json(out, results)
        lines.append(f"{experiment}, {half}: {summary(rows)}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)

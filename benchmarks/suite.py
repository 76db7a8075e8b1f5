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
from typing import Any, Literal, TypeAlias

import numpy as np
import tyro

from benchmarks import records
from benchmarks.calls import run_module
from benchmarks.suite_tasks import PEERS, TASKS, Half, Task, earlier_flags
from benchmarks.timing import write_json
from jaxrl import load_study
from jaxrl.compare.statistics import iqm
from jaxrl.process.machine import available_cpus
from jaxrl.runs.admission import has_progress
from jaxrl.runs.folder import read_manifest
from jaxrl.sweeps.grid import make_methods, read_seeds
from jaxrl.sweeps.planning import earlier_defaults

Rows: TypeAlias = dict[str, dict[str, Any]]  # by environment
Version: TypeAlias = Literal["today", "before", "peer"]

KEPT = records.RESULTS / "suite.json"
SEEDS = "1-3"


def _sweep(experiment: str, tasks: Sequence[Task], seeds: str, folder: Path, *flags: str) -> Rows:
    """Trains and scores tasks of one budget, and returns each one's scores by seed."""
    where = "--env", *(x.env for x in tasks), "--seeds", seeds, "--dir", folder
    shared = *tasks[0].flags, *flags
    [method], numbers = make_methods([experiment], [], shared), [*map(str, read_seeds([seeds]))]
    runs = {x.env: [folder / experiment / x.env / f"seed{n}" for n in numbers] for x in tasks}
    for env, own in runs.items():
        for run in filter(has_progress, own):
            if changed := earlier_defaults(method, env, run):
                sys.exit(f"error: {run} had another {', '.join(changed)}. Choose other --runs.")
    run_module("jaxrl", "sweep", experiment, *where, "--jobs", available_cpus(), "--", *shared)
    rows: Rows = {}
    for env, own in runs.items():
        scores = load_study(folder / experiment / env).scores[experiment][env]
        commit = read_manifest(own[0]).git_commit
        rows[env] = {"scores": {x: scores[x] for x in numbers}, "commit": commit}
    return rows


def _peer(experiment: str, task: Task, seed: int, folder: Path) -> float:
    """A peer's score. Its runs do not resume, but a finished one is not repeated."""
    if not (path := folder / f"{task.env}-seed{seed}.json").exists():
        words = *PEERS[experiment], task.env, task.steps, task.action_repeat, seed
        said = run_module("benchmarks.suite_peer", *words, stdout=subprocess.PIPE)
        write_json(path, {"mean_return": float(said.split()[-1])})
    return json.loads(path.read_text())["mean_return"]


def score(
    experiment: str, version: Version, tasks: Sequence[Task], flags: str, seeds: str, folder: Path
) -> Rows:
    """Scores a version on tasks of one budget."""
    if version == "peer":
        numbers = read_seeds([seeds])
        return {
            x.env: {"scores": {str(n): _peer(experiment, x, n, folder) for n in numbers}}
            for x in tasks
        }
    earlier = earlier_flags(experiment) if version == "before" else []
    return _sweep(experiment, tasks, seeds, folder, *earlier, *shlex.split(flags))


def random_play(tasks: Sequence[Task], runs: Path) -> dict[str, float]:
    """Random play's score on tasks of one action repeat. All experiments share its runs."""
    folder = runs / "random" / f"repeat{tasks[0].action_repeat}"
    rows = _sweep("random_agent", [x._replace(steps=1000) for x in tasks], "1", folder)
    return {env: row["scores"]["1"] for env, row in rows.items()}


def scaled(task: Task, row: dict[str, Any]) -> np.ndarray:
    """Each seed's score, from random play at 0 to the task's mark at 1."""
    return (np.array([*row["scores"].values()]) - row["random"]) / (task.mark - row["random"])


def summary(tasks: Sequence[Task], rows: Rows) -> str:
    """The interquartile mean and the mean of all runs' scaled scores, and the worst task."""
    each = {x.env: scaled(x, rows[x.env]) for x in tasks}
    means = {env: statistics.fmean(x) for env, x in each.items()}
    worst, mean = min(means, key=means.__getitem__), statistics.fmean(means.values())
    return f"IQM {iqm([*each.values()]):.2f}, mean {mean:.2f}, worst {means[worst]:.2f} on {worst}"


def _compare(tasks: Sequence[Task], rows: Rows, runs: Path) -> None:
    """Writes a comparison of the runs in a folder, on the suite's scale."""
    lines = [f"{x.env},{rows[x.env]['random']},{x.mark}\n" for x in tasks if x.env in rows]
    (bounds := runs.with_name("bounds.csv")).write_text("".join(["env,low,high\n", *lines]))
    run_module(
        "jaxrl", "compare", runs, "--normalise", bounds, "--out", runs.with_name("comparison")
    )


def main(
    experiments: tuple[str, ...] = tuple(TASKS),
    halves: tuple[Half, ...] = ("tuning", "held-out"),
    versions: tuple[Version, ...] = ("today",),
    envs: tuple[str, ...] = (),
    flags: str = "",
    seeds: str = SEEDS,
    runs: Path = Path("runs/suite"),
    keep: bool = False,
) -> None:
    """Train and score each experiment on its tasks, with jaxrl sweep and jaxrl compare.

    Args:
        experiments: Which to score.
        halves: Choose settings on the tuning half alone, and score the held-out half once.
        versions: Today's defaults, those of release 0.1, or a peer's, with the bench extra.
        envs: Only these tasks.
        flags: For every run, as in --flags="--agent.discount 0.995". Give them their own --runs.
        seeds: As for jaxrl sweep.
        runs: Where the run folders go. results.json there has every score so far.
        keep: Add to benchmarks/results/suite.json what it lacks. Then run benchmarks.tables.
    """
    known = {*TASKS, *(x.env for own in TASKS.values() for half in own.values() for x in half)}
    if unknown := {*experiments} - {*TASKS} | {*envs} - known:
        sys.exit(
            f"error: The suite has no {', '.join(unknown)}. It has: {', '.join(sorted(known))}."
        )
    if keep and (flags or seeds != SEEDS):
        sys.exit("error: --keep is for the defaults, on the usual seeds.")
    if flags and "peer" in versions:
        sys.exit("error: A peer takes no --flags.")
    out, lines = KEPT if keep else runs / "results.json", []
    results = json.loads(out.read_text()) if out.exists() else {}
    exists = {"today": TASKS, "before": [x for x in TASKS if earlier_flags(x)], "peer": PEERS}
    for experiment, version, half in itertools.product(experiments, versions, halves):
        tasks = [x for x in TASKS[experiment][half] if x.env in (envs or [x.env])]
        if not tasks or experiment not in exists[version]:
            continue
        rows = results.setdefault(experiment, {}).setdefault(version, {})
        due = [x for x in tasks if not (keep and x.env in rows)]
        folder = runs / experiment / version / half
        for _, group in itertools.groupby(due, lambda x: x.flags):
            chance = random_play(alike := [*group], runs)
            for env, row in score(experiment, version, alike, flags, seeds, folder).items():
                rows[env] = {"random": chance[env]} | row
            write_json(out, results)
        if due and version != "peer":
            _compare(TASKS[experiment][half], rows, folder / experiment)
        lines.append(f"{experiment}, {version}, {half}: {summary(tasks, rows)}")
    print(*lines or ["None of these experiments has such a version or task."], sep="\n")


if __name__ == "__main__":
    tyro.cli(main)

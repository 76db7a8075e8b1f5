"""Reruns the published scores: python -m benchmarks.learning. Run again, it resumes."""

import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import tyro

from benchmarks import records
from benchmarks.calls import run_module
from benchmarks.scores import SCORES, Score

RUNS = Path("runs/learning")


def _call(*args: object) -> dict[str, Any]:
    return dict(json.loads(run_module(*args, "--json", stdout=subprocess.PIPE)))


def rerun(score: Score, seed: int, runs: Path, results: Path | None) -> float:
    """Trains and evaluates one seed, and returns its score. Records it in `results`, if given."""
    if score.teacher:  # on another seed than the score's, so that its starts are new
        recording = "--episodes", 20, "--seed", 2, "--record", score.demonstrations(seed, runs)
        _call("jaxrl", "evaluate", runs / SCORES[score.teacher].run(seed), *recording)
    _call(*score.command(seed, runs))
    run = score.run(seed)
    scoring = "--episodes", score.episodes, "--actions", score.actions, "--trust"
    result = _call("jaxrl", "evaluate", runs / run, *scoring)
    if results:
        command = shlex.join(["python", "-m", *score.command(seed, RUNS)])  # no private path
        records.keep(run, runs / run, command, result, results)
        if score.keep_policy:
            records.keep_policy(run, runs / run, result["step"], results)
    return result["mean_return"]


def _sources(score: Score) -> list[str]:
    """The scores whose runs this one learns from, directly or not."""
    name = score.teacher or score.source or score.data.rpartition("/")[0]
    return [name, *_sources(SCORES[name])] if name else []


def main(
    envs: tuple[str, ...] = (),
    experiments: tuple[str, ...] = (),
    only: tuple[str, ...] = (),
    runs: Path = RUNS,
    keep: bool = False,
) -> None:
    """Train and evaluate each seed of the scores in benchmarks/scores.py.

    Args:
        envs: Only the scores on these environments.
        experiments: Only the scores of these experiments.
        only: Only the runs whose folder has one of these in it, such as Pong/seed21 or accelerator.
        runs: Where the run folders go.
        keep: Record the runs in benchmarks/results. Then run benchmarks.tables.
    """
    scores = [
        score
        for score in SCORES.values()
        if score.env in (envs or [score.env])
        and score.experiment in (experiments or [score.experiment])
    ]
    if unknown := {*envs, *experiments} - {x for s in scores for x in (s.env, s.experiment)}:
        known = ", ".join(SCORES)
        print(f"error: No score for {', '.join(unknown)}. There are: {known}.", file=sys.stderr)
        sys.exit(2)
    scores = [x for score in scores if (x := score.narrowed_to(only)).seeds]
    needed = {name for score in scores for name in _sources(score)} - {x.name for x in scores}
    for score in [x for x in SCORES.values() if x.name in needed] + scores:
        means = [rerun(score, x, runs, records.RESULTS if keep else None) for x in score.seeds]
        seeds = ", ".join(f"{mean:.1f}" for mean in means)
        print(
            f"{score.name} at {score.steps:,} steps: {statistics.fmean(means):.1f} ({seeds})",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main)

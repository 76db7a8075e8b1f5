"""A folder's runs as curves and scores, whether or not they are finished."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxrl.compare.curves import (
    RETURN,
    Along,
    Curves,
    Log,
    MeanCurve,
    curves_of,
    mean_curves,
    warn_of_gaps,
)
from jaxrl.compare.results import Result
from jaxrl.compare.sources import ScoreKind, episodes_of, name_and_path, read_source
from jaxrl.console import say
from jaxrl.errors import require
from jaxrl.runs.checkpoints import latest_record
from jaxrl.runs.folder import find_runs, read_manifest


@dataclass(frozen=True)
class Study:
    """Scores and curves, each by method and then by environment."""

    scores: dict[str, dict[str, dict[str, float]]]  # and then by seed, of the runs that have one
    curves: Curves
    mean_curves: dict[str, dict[str, MeanCurve]]


def load_study(
    *paths: str | os.PathLike[str],
    metric: str = RETURN,
    x: Along = "steps",
    window: int = 100,
    score: ScoreKind = "evaluation",
) -> Study:
    """Read the scores and curves of the runs in or under these folders, for plots of your own."""
    require(paths, "Name a folder of runs.")
    require(x in ("steps", "episodes", "time"), f"x is steps, episodes or time, not {x!r}.")
    require(score in ("evaluation", "training"), f"score is evaluation or training, not {score!r}.")
    require(window >= 1, f"window must be at least 1, not {window}.")
    typed = [os.fspath(path) for path in paths]
    logs, scores = read_logs(typed), dict[str, dict[str, dict[str, float]]]()
    methods = {log.run_dir: log.method for log in logs}
    for result in (one for path in typed for one in read_source(path, score, window)):
        if isinstance(result, Result):
            method = methods.get(result.run_dir and result.run_dir.resolve(), result.method)
            scores.setdefault(method, {}).setdefault(result.env, {})[result.seed] = result.score
    curves = curves_of(logs, metric, x, window)
    warn_of_gaps(logs, curves)
    return Study(scores, curves, mean_curves(curves))


def read_logs(typed: Sequence[str]) -> list[Log]:
    """Reads the runs at each PATH or NAME=PATH. Those in one folder of seeds are one method."""
    named: dict[Path, str] = {}
    for name, path in map(name_and_path, typed):
        named |= {run.resolve(): name for run in find_runs(path)}
    configs = {run: read_manifest(run).config for run in named}
    # One experiment may have been run with several settings, in folders of the user's choice.
    groups = {run: run.parent if run.name.startswith("seed") else run for run in named}
    cells = {run: (str(x.get("experiment")), str(x.get("env"))) for run, x in configs.items()}
    common, logs = os.path.commonpath([group.parent for group in groups.values()]), []
    agents: dict[tuple[str, str], object] = {}
    folders: dict[tuple[str, str], set[Path]] = {}
    for run, cell in cells.items():
        folders.setdefault(cell, set()).update([] if named[run] else [groups[run]])
    for run, (experiment, env) in cells.items():
        is_alone = len(folders[experiment, env]) == 1
        method = named[run] or (experiment if is_alone else str(groups[run].relative_to(common)))
        expected = latest_record(run).episodes  # first, since a run in progress adds to its log
        episodes = episodes_of(run)
        if (count := len(episodes.steps) if episodes else 0) < expected:
            say(
                f"Warning: {run}/episodes.csv has {count:,} of the run's {expected:,} episodes, so "
                "its curve is not whole. Restore it from a copy."
            )
        env += "-ram" if configs[run].get("atari", {}).get("ram") else ""
        logs.append(Log(method, env, episodes, run))
        agent = configs[run].get("agent")
        if agents.setdefault((method, env), agent) != agent:
            say(f"Warning: {run} has other --agent settings than the first run of {method}.")
    return logs

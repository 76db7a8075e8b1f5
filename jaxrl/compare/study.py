"""A folder's runs as curves and scores, whether or not they are finished."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxrl.compare.curves import RETURN, Along, curves_of, mean_curves, shared_time, warn_of_gaps
from jaxrl.compare.results import Log, Result
from jaxrl.compare.sources import RunFolder, ScoreKind, name_and_path, result_of
from jaxrl.errors import require
from jaxrl.figures.curves import Curves, MeanCurve
from jaxrl.process.console import say
from jaxrl.runs.folder import find_runs
from jaxrl.runs.identity import Identity, differences_among, stored_identity


@dataclass(frozen=True)
class Study:
    """Scores and curves, each by method and then by environment."""

    scores: dict[str, dict[str, dict[str, float]]]  # and then by seed, of the runs that have one
    curves: Curves
    mean_curves: dict[str, dict[str, MeanCurve]]
    info: dict[str, dict[str, dict[str, dict[str, float]]]]  # then by key of --log-info, and seed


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
    runs = read_logs([os.fspath(path) for path in paths])
    scores: dict[str, dict[str, dict[str, float]]] = {}
    info: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
    for run, log in runs.items():
        if isinstance(result := result_of(run, score, window), Result):
            own = scores.setdefault(log.method, {}).setdefault(log.env, {})
            require(
                run.seed not in own,
                f"{run.path} is a second seed {run.seed} of {log.method} on {log.env}. Leave one "
                "out, or name their methods apart as NAME=PATH.",
            )
            own[run.seed] = result.score
            by_key = info.setdefault(log.method, {}).setdefault(log.env, {})
            for key, mean in result.info.items():
                by_key.setdefault(key, {})[run.seed] = mean
    logs = list(runs.values())
    curves = curves_of(logs, metric, window)[x]
    warn_of_gaps(logs, curves)
    for method, note in shared_time(logs).items() if x == "time" else ():
        say(f"Warning: the time of {method} is that of {note}.")
    return Study(scores, curves, mean_curves(curves), info)


def read_logs(typed: Sequence[str]) -> dict[RunFolder, Log]:
    """Reads the runs at each PATH or NAME=PATH, and warns of what would make a curve mislead."""
    named: dict[Path, str] = {}
    for name, path in map(name_and_path, typed):
        named |= {run.resolve(): name for run in find_runs(path)}
    logs = {}
    seeds: dict[str, list[tuple[str, Identity]]] = {}
    for run, method in _methods({RunFolder(path): name for path, name in named.items()}).items():
        if lost := run.lost_rows():
            say(f"Warning: {lost}")
        named_identity = str(run.path), stored_identity(run.path, run.record.step)
        seeds.setdefault(f"Runs of {method} on {run.log.env}", []).append(named_identity)
        logs[run] = replace(run.log, method=method)
    for subject, identities in seeds.items():
        for difference in differences_among(identities):
            say(f"Warning: {subject} differ in {difference}.")
    return logs


def _methods(named: Mapping[RunFolder, str]) -> dict[RunFolder, str]:
    """Each run's method: the name that it was given, or else its experiment.

    One experiment may have been run with several settings, in folders of the user's choice. Then
    each folder of seeds is a method.
    """
    groups = {x: x.path.parent if x.path.name.startswith("seed") else x.path for x in named}
    common = os.path.commonpath([group.parent for group in groups.values()])
    unnamed = [run for run, name in named.items() if not name]
    folders: dict[tuple[str, str], set[Path]] = {}
    for run in unnamed:
        folders.setdefault((run.log.method, run.log.env), set()).add(groups[run])
    methods = dict(named)
    for run in unnamed:
        rivals, folder = folders[run.log.method, run.log.env], groups[run].relative_to(common)
        if len({x.name for x in rivals}) == 1 and folder.parent.name:
            folder = folder.parent  # fast/Pong and fast/Qbert are one method
        methods[run] = run.log.method if len(rivals) == 1 else str(folder)
    return methods

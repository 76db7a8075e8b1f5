"""jaxrl status: lists the state of each run."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import tyro

from jaxrl.cli.running import parse
from jaxrl.process.console import as_score
from jaxrl.sweeps.status import statuses


@dataclass(frozen=True, kw_only=True)
class StatusFlags:
    """List runs as waiting, running, stale, failed, pruned or done."""

    folders: tyro.conf.Positional[tuple[str, ...]] = ("runs",)
    """Run folders, or folders that hold some."""
    json: bool = False
    """Print them as one JSON object."""


def run(args: Sequence[str]) -> None:
    """Prints the state, progress and score of the runs under the folders that `args` name."""
    flags = parse(StatusFlags, args, prog="jaxrl status")
    runs = statuses([Path(folder).expanduser() for folder in flags.folders])
    counts = Counter(run.state for run in runs)
    if flags.json:
        print(json.dumps({"runs": [asdict(run) for run in runs], "counts": counts}))
        return
    progress = [f"{run.used:,}/{run.budget}" if run.budget else "" for run in runs]
    name_width, progress_width = max(len(run.run_dir) for run in runs), max(map(len, progress))
    for run, used in zip(runs, progress, strict=True):
        score = "" if run.score is None else f"score {as_score(run.score, 2)}"
        cells = f"{run.state:7}", run.run_dir.ljust(name_width), used.rjust(progress_width)
        print("  ".join(filter(None, [*cells, score, run.note])))
    print(", ".join(f"{count} {state}" for state, count in counts.items()))

"""jaxrl plot: draws learning curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from jaxrl.cli.running import parse
from jaxrl.compare.curves import (
    RETURN,
    Along,
    curves_of,
    label_of,
    mark_shared_time,
    mean_curves,
    warn_of_gaps,
)
from jaxrl.compare.figures import draw_curves
from jaxrl.compare.study import read_logs
from jaxrl.compare.style import Style
from jaxrl.compare.tables import curves_csv
from jaxrl.errors import require, require_range
from jaxrl.runs.files import write_output


@dataclass(frozen=True, kw_only=True)
class PlotFlags(Style):
    """Draw each method's mean over its seeds, with a panel for each environment."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that hold some. NAME=PATH names a method."""
    metric: str = RETURN
    """The training return, evaluation, evaluation/success_rate, or a key of metrics.jsonl."""
    x: Along = "steps"
    """What the curves run along."""
    window: int = 100
    """Episodes in the moving average of the training return."""
    out: str | None = None
    """A .png or .pdf file; None is curves.png. The data goes beside it, with .csv added."""


def run(args: Sequence[str]) -> None:
    """Plots the runs that `args` name, and prints the figure's path."""
    flags = parse(PlotFlags, args, "label", "colour", prog="jaxrl plot")
    require(flags.runs, "Name a run folder, or a folder that holds some.")
    require_range(flags, "window", 1, 10**15)
    out, logs = Path(flags.out or "curves.png").expanduser(), list(read_logs(flags.runs).values())
    data = Path(f"{out}.csv")
    is_ours = data.is_file() and data.read_bytes().startswith(b"method,env,")
    for path in [data] if flags.out else [out, data]:
        require(
            is_ours or not path.exists(), f"{path} is not from jaxrl plot. Choose another --out."
        )
    methods = [log.method for log in logs]
    found = curves_of(logs, flags.metric, flags.window)[flags.x]
    require(found, "No episode has ended in these runs yet. Plot them later.")
    warn_of_gaps(logs, found)
    curves = {name: found[x] for x, name in flags.names(methods).items() if x in found}
    lines = flags.lines(methods)
    if flags.x == "time":
        shown = [log._replace(method=flags.names(methods)[log.method]) for log in logs]
        curves = mark_shared_time(curves, shown, lines)
    means, axes = mean_curves(curves, flags.band, flags.log_x), (flags.x, label_of(flags.metric))
    draw_curves(means, axes, flags, lines, out, curves)
    write_output(data, curves_csv(means, axes).encode(), replace=True)
    print(out)

"""jaxrl plot: draws learning curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from jaxrl.cli.running import parse
from jaxrl.errors import require, require_range
from jaxrl.evaluation.plots import plot_runs


@dataclass(frozen=True, kw_only=True)
class PlotFlags:
    """Draw the training episodes of one run or many, with a panel for each environment."""

    runs: tyro.conf.Positional[tuple[str, ...]]
    """Run folders, or folders that hold some."""
    x: Literal["steps", "episodes", "time"] = "steps"
    """What the curves run along."""
    window: int = 100
    """Episodes in the moving average."""
    out: str = "curves.png"
    """A .png or .pdf file, which is replaced."""


def run(args: Sequence[str]) -> None:
    """Plots the runs that `args` name, and prints the figure's path."""
    flags = parse(PlotFlags, args, prog="jaxrl plot")
    require(flags.runs, "Name a run folder, or a folder that holds some.")
    require_range(flags, "window", 1, 10**15)
    out = Path(flags.out).expanduser()
    plot_runs([Path(run).expanduser() for run in flags.runs], out, flags.x, flags.window)
    print(out)

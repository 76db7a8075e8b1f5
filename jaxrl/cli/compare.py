"""jaxrl compare: curves, statistics and tables that compare methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from jaxrl.cli.running import parse
from jaxrl.compare.comparison import compare
from jaxrl.compare.figures import draw_figures
from jaxrl.compare.sources import ScoreKind, name_and_path, read_source
from jaxrl.compare.tables import make_tables, runs_csv
from jaxrl.console import say
from jaxrl.errors import require, require_range
from jaxrl.runs.folder import write_output


@dataclass(frozen=True, kw_only=True)
class CompareFlags:
    """Turn runs into a paper's curves, statistics and tables."""

    sources: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="PATH...")]
    """Folders of runs or of monitor.csv files, or CSV files of scores. NAME=PATH names a method."""
    score: ScoreKind = "evaluation"
    """A run's score: that of jaxrl evaluate at its last step, or of its last training episodes."""
    window: int = 100
    """Episodes in the curves' moving average, and in a training score."""
    normalise: str = "auto"
    """human, min-max, none, or a CSV file of env,low,high. Auto is human on Atari, else min-max."""
    resamples: int = 10_000
    """For each bootstrap interval."""
    force: bool = False
    """Go on despite missing seeds, or budgets or protocols that differ."""
    format: Literal["pdf", "png"] = "pdf"
    """Of the figures."""
    out: str = "comparison"
    """The folder for figures and tables, in which those of the same names are replaced."""

    def __post_init__(self) -> None:
        require(self.sources, "Name a folder of runs, or a CSV file of scores.")
        require_range(self, "window", 1, 10**15)
        require_range(self, "resamples", 100, 10**6)


def run(args: Sequence[str]) -> None:
    """Compares the runs that `args` name, writes the figures and tables, and prints the tables."""
    flags = parse(CompareFlags, args, prog="jaxrl compare")
    found = [x for typed in flags.sources for x in read_source(typed, flags.score, flags.window)]
    comparison = compare(found, flags.normalise, flags.resamples, flags.force)
    out, tables = Path(flags.out).expanduser(), make_tables(comparison)

    warnings = "".join(f"Warning: {warning}\n" for warning in comparison.warnings)
    files = {"runs.csv": runs_csv(comparison), "warnings.txt": warnings}
    for name, table in tables.items():
        files |= {f"{name}.md": table.markdown(), f"{name}.tex": table.latex()}
        files[f"{name}.csv"] = table.csv()
    inputs = {name_and_path(typed)[1].resolve() for typed in flags.sources}
    inputs.add(Path(flags.normalise).expanduser().resolve())
    for name in files:
        require(
            (out / name).resolve() not in inputs,
            f"The results would replace {out / name}, which is read. Choose another --out.",
        )
    for name, text in files.items():
        write_output(out / name, text.encode(), replace=True)
    draw_figures(comparison, out, flags.format, flags.window)
    print("\n".join(table.markdown() for table in tables.values()), end="")
    say(f"{warnings}Figures and tables are in {out}.")

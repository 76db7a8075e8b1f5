"""jaxrl compare: curves, statistics and tables that compare methods."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import tyro

from jaxrl.cli.running import parse
from jaxrl.compare.comparison import Comparison, checked, compare
from jaxrl.compare.curves import (
    EVALUATION,
    RETURN,
    Curves,
    Log,
    MeanCurve,
    curves_of,
    iqm_curves,
    label_of,
    mark_shared_time,
    mean_curves,
    warn_of_gaps,
)
from jaxrl.compare.figures import draw_curves, draw_figures
from jaxrl.compare.output import replacing_output
from jaxrl.compare.results import Result
from jaxrl.compare.sources import ScoreKind, name_and_path, read_source
from jaxrl.compare.style import Style
from jaxrl.compare.tables import curves_csv, make_tables, runs_csv
from jaxrl.errors import require, require_range
from jaxrl.process.console import say
from jaxrl.runs.files import write_output
from jaxrl.runs.sharing import shareable

# The mean curves, the labels of the axes, and each seed's curves.
_Figure: TypeAlias = tuple[dict[str, dict[str, MeanCurve]], tuple[str, str], Curves | None]


@dataclass(frozen=True, kw_only=True)
class CompareFlags(Style):
    """Turn runs into a paper's curves, statistics and tables."""

    sources: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="PATH...")]
    """Folders of runs or of monitor.csv files, or CSV files of scores. NAME=PATH names a method."""
    score: ScoreKind = "evaluation"
    """A run's score: that of jaxrl evaluate at its last step, or of its last training episodes."""
    metric: str = RETURN
    """Of the curves: the training return, evaluation, or any that jaxrl plot takes."""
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
    """The folder for figures and tables, where they replace an earlier comparison's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.sources, "Name a folder of runs, or a CSV file of scores.")
        require_range(self, "window", 1, 10**15)
        require_range(self, "resamples", 100, 10**6)


def run(args: Sequence[str]) -> None:
    """Compares the runs that `args` name, writes the figures and tables, and prints the tables."""
    flags = parse(CompareFlags, args, "label", "colour", prog="jaxrl compare")
    found = [x for typed in flags.sources for x in read_source(typed, flags.score, flags.window)]
    results = [x for x in found if isinstance(x, Result)]
    methods = [result.method for result in results]
    if len(results) < len(found):  # first, as a method without scores is no slip in --label
        checked(found, flags.force)
        methods += [x.method for x in found if not isinstance(x, Result) and x.method]
    names, lines = flags.names(methods), flags.lines(methods)
    results = [
        replace(x, method=names[x.method])
        for method in names
        for x in results
        if x.method == method
    ]
    unusable = [x for x in found if not isinstance(x, Result)]
    comparison = compare([*results, *unusable], flags.normalise, flags.resamples, flags.force)
    curves = _curves(comparison, flags, lines)
    out, tables = Path(flags.out).expanduser(), make_tables(comparison)

    warnings = "".join(f"Warning: {warning}\n" for warning in comparison.warnings)
    files = {"runs.csv": runs_csv(comparison), "warnings.txt": shareable(warnings)}
    files |= {f"{name}.csv": curves_csv(*figure[:2]) for name, figure in curves.items()}
    for name, table in tables.items():
        files |= {f"{name}.md": table.markdown(), f"{name}.tex": table.latex()}
        files[f"{name}.csv"] = table.csv()
    inputs = {name_and_path(typed)[1].resolve() for typed in flags.sources}
    inputs.add(Path(flags.normalise).expanduser().resolve())
    with replacing_output(out, inputs) as new:
        for name, text in files.items():
            write_output(new / name, text.encode())
        for name, (means, labels, seeds) in curves.items():
            draw_curves(means, labels, flags, lines, new / f"{name}.{flags.format}", seeds)
        draw_figures(comparison, flags, lines, new, flags.format)
    print("\n".join(table.markdown() for table in tables.values()), end="")
    say(f"{warnings}Figures and tables are in {out}.")


def _curves(
    comparison: Comparison, flags: CompareFlags, lines: dict[str, Any]
) -> dict[str, _Figure]:
    """Each figure of curves, by its name."""
    runs = [run for row in comparison.cells.values() for cell in row.values() for run in cell]
    logs = [Log(x.method, x.env, x.episodes, x.run_dir, x.together) for x in runs]
    curves, label = curves_of(logs, flags.metric, flags.window), label_of(flags.metric)
    if not (by_steps := curves["steps"]):
        return {}
    warn_of_gaps([log for log in logs if log.episodes or log.run_dir], by_steps)
    curves["time"] = mark_shared_time(curves["time"], logs, lines)
    figures: dict[str, _Figure] = {
        f"curves-{along}": (mean_curves(seeds, flags.band, flags.log_x), (along, label), seeds)
        for along, seeds in curves.items()
        if along != "episodes"
    }
    if flags.metric in (RETURN, EVALUATION) and (iqms := iqm_curves(by_steps, comparison.scale)):
        by_method = {method: {"": curve} for method, curve in iqms.items()}
        figures["curves-iqm"] = by_method, ("steps", f"IQM of the {comparison.scale.label}"), None
    return figures

"""A comparison's tables, as Markdown, LaTeX and CSV. A name stays text in each."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from tabulate import tabulate

from jaxrl.compare.comparison import Comparison
from jaxrl.compare.results import Cells, Result, envs_of, info_keys
from jaxrl.compare.statistics import Estimate
from jaxrl.evaluation.result import mean_interval
from jaxrl.figures.curves import Chart
from jaxrl.tables import INFO, as_csv, with_ends

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # a row's end would take them as its option
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def shown(estimate: Estimate) -> str:
    """A number and its interval, with about three significant digits."""
    size = abs(estimate.value)
    decimals = 0 if size >= 1000 else 1 if size >= 10 else 2 if size > 1 else 3
    if 1e-12 < size < 0.1:  # anything smaller is a rounding error
        decimals = 2 - math.floor(math.log10(size))
    value, low, high = (f"{x:z.{decimals}f}" for x in estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Table:
    """Rows of names and numbers, which can be written in three formats."""

    caption: str
    labels: list[str]  # the headings of the columns of names
    columns: list[str]  # and those of numbers
    rows: list[tuple[list[str], list[Estimate | None]]]

    def markdown(self) -> str:
        """Writes the table as Markdown, under its caption."""
        return f"{self.caption}\n\n{self._laid_out('pipe', _markdown, shown)}\n"

    def latex(self) -> str:
        """Writes the table as a LaTeX tabular, for the booktabs package."""
        # tabulate's own booktabs format escapes the $ of a number, and not the [ of a name.
        text = self._laid_out("latex_raw", _latex, lambda x: f"${shown(x)}$".replace(" ", r"\;", 1))
        for rule in r"\toprule", r"\midrule", r"\bottomrule":
            text = text.replace(r"\hline", rule, 1)
        return f"% {self.caption}\n{text}\n"

    def csv(self) -> str:
        """Writes the table as CSV, with a column for each end of an interval."""
        ends = chain(*map(with_ends, self.columns))
        rows = [[*names, *chain(*(x or [None] * 3 for x in cells))] for names, cells in self.rows]
        return as_csv([[*self.labels, *ends], *rows])

    def _laid_out(
        self, form: str, name: Callable[[str], str], number: Callable[[Estimate], str]
    ) -> str:
        rows = [
            [*map(name, names), *(x and number(x) for x in cells)] for names, cells in self.rows
        ]
        sides = ["left"] * len(self.labels) + ["right"] * len(self.columns)
        header = list(map(name, self.labels + self.columns))
        return tabulate(rows, header, form, disable_numparse=True, colalign=sides)


def make_tables(comparison: Comparison) -> dict[str, Table]:
    """Builds the tables of scores, aggregates and improvements, leaving out any without rows."""
    tables = {
        "scores": _scores(comparison.cells),
        "aggregates": Table(
            f"{comparison.scale.label.capitalize()}, with 95% stratified bootstrap intervals.",
            ["method"],
            comparison.statistics,
            [([k], [*row.values()]) for k, row in comparison.aggregates.items()],
        ),
        "improvement": Table(
            "Probability of improvement, with 95% stratified bootstrap intervals.",
            ["method", "over"],
            ["probability"],
            [([*pair], [x]) for pair, x in comparison.improvements.items()],
        ),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _scores(cells: Cells) -> Table:
    """A row for each environment's return, and under it one for each key of --log-info."""
    rows = []
    for env in envs_of(cells):
        column = [row.get(env, []) for row in cells.values()]
        rows.append(([env, "return"], [_mean([x.score for x in runs]) for runs in column]))
        for key in info_keys(column):
            sums = ([x.info.get(key, math.nan) for x in runs] for runs in column)
            rows.append(([env, INFO + key], [*map(_mean, sums)]))
    labels = ["env", "metric"] if len(rows) > len(envs_of(cells)) else ["env"]
    rows = [(names[: len(labels)], means) for names, means in rows]
    return Table("Mean score over seeds, with 95% t intervals.", labels, list(cells), rows)


def curves_csv(chart: Chart) -> str:
    """Writes the points of a figure of curves, with the ends of their bands."""
    rows = [
        [chart.name(method), env, *point]
        for method, row in chart.means.items()
        for env, curve in row.items()
        for point in zip(*(column.tolist() for column in curve), strict=True)
    ]
    return as_csv([["method", "env", chart.x, chart.y, "low", "high"], *rows])


def runs_csv(runs: Sequence[Result]) -> str:
    """Writes each run's score, in the form that a comparison reads."""
    keys, rows = info_keys([runs]), []
    for run in runs:
        known = run.budget and run.budget.unit == "steps" and run.budget_is_exact
        steps = run.budget.size if run.budget and known else ""
        rows.append([run.method, run.env, run.seed, run.score, steps, *map(run.info.get, keys)])
    return as_csv([["method", "env", "seed", "score", "steps", *(INFO + x for x in keys)], *rows])


def _mean(values: list[float]) -> Estimate | None:
    """The mean over seeds, or None unless all have a value."""
    if not values or any(map(math.isnan, values)):
        return None
    return Estimate(math.fsum(values) / len(values), *mean_interval(values) or ())


def _markdown(name: str) -> str:
    # An underscore within a word is no emphasis.
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(name.split()))


def _latex(name: str) -> str:
    return " ".join(name.split()).translate(_LATEX).replace("--", "-{}-")

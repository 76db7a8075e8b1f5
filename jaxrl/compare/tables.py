"""A comparison's tables, as Markdown, LaTeX and CSV. A name stays text in each."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.compare.comparison import Comparison
from jaxrl.compare.curves import MeanCurve
from jaxrl.compare.results import Cells, envs_of, info_keys
from jaxrl.compare.statistics import Estimate
from jaxrl.evaluation.result import mean_interval
from jaxrl.tables import INFO, escaped

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # a row's end would take them as its option
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Cell(NamedTuple):
    """A number in a table, with its interval if it has one."""

    value: float
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        size = abs(self.value)
        decimals = 0 if size >= 1000 else 1 if size >= 10 else 2 if size > 1 else 3
        if 1e-12 < size < 0.1:  # three significant digits. Anything smaller is a rounding error
            decimals = 2 - math.floor(math.log10(size))
        value, low, high = (f"{x:z.{decimals}f}" for x in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


@dataclass(frozen=True)
class Table:
    """Rows of names and numbers, which can be written in three formats."""

    caption: str
    labels: list[str]  # the headings of the columns of names
    columns: list[str]  # and those of numbers
    rows: list[tuple[list[str], list[Cell | None]]]

    def markdown(self) -> str:
        """Writes the table as Markdown, under its caption."""
        header = [_markdown(name) for name in self.labels + self.columns]
        rule = ["---"] * len(self.labels) + ["---:"] * len(self.columns)
        body = [[*map(_markdown, names), *_shown(cells)] for names, cells in self.rows]
        lines = (f"| {' | '.join(row)} |\n" for row in [header, rule, *body])
        return f"{self.caption}\n\n{''.join(lines)}"

    def latex(self) -> str:
        """Writes the table as a LaTeX tabular, for the booktabs package."""
        rows = [list(map(_latex, self.labels + self.columns))]
        for names, cells in self.rows:
            rows.append([*map(_latex, names), *(f"${x}$" if x else "" for x in _shown(cells))])
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        begin = rf"\begin{{tabular}}{{{'l' * len(self.labels)}{'r' * len(self.columns)}}}"
        lines = [f"% {self.caption}", begin, r"\toprule", header, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).replace(" [", r"\;[")

    def csv(self) -> str:
        """Writes the table as CSV, with a column for each end of an interval."""
        ends = [f"{name}{end}" for name in self.columns for end in ("", " low", " high")]
        rows = [
            [*names, *(x for cell in cells for x in cell or Cell(math.nan))]
            for names, cells in self.rows
        ]
        return _csv([self.labels + ends, *rows])


def make_tables(comparison: Comparison) -> dict[str, Table]:
    """Builds the tables of scores, aggregates and improvements, leaving out any without rows."""
    tables = {
        "scores": _scores(comparison.cells),
        "aggregates": Table(
            f"{comparison.scale.label.capitalize()}, with 95% stratified bootstrap intervals.",
            ["method"],
            comparison.statistics,
            [([k], [*map(_cell, row.values())]) for k, row in comparison.aggregates.items()],
        ),
        "improvement": Table(
            "Probability of improvement, with 95% stratified bootstrap intervals.",
            ["method", "over"],
            ["probability"],
            [([*pair], [_cell(x)]) for pair, x in comparison.improvements.items()],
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


def curves_csv(means: Mapping[str, Mapping[str, MeanCurve]], labels: tuple[str, str]) -> str:
    """Writes the points of a figure of curves, with the ends of their bands."""
    header = ["method", "env", "minutes" if labels[0] == "time" else labels[0], labels[1]]
    rows = [
        [method, env, *point]
        for method, row in means.items()
        for env, curve in row.items()
        for point in zip(*(column.tolist() for column in curve), strict=True)
    ]
    return _csv([[*header, "low", "high"], *rows])


def runs_csv(comparison: Comparison) -> str:
    """Writes each run's score, in the form that a comparison reads."""
    runs = [x for row in comparison.cells.values() for cell in row.values() for x in cell]
    keys = info_keys([runs])
    rows: list[Sequence[object]] = [
        ["method", "env", "seed", "score", "steps", *(INFO + key for key in keys)]
    ]
    for run in runs:
        known = run.budget and run.budget.unit == "steps" and run.budget_is_exact
        steps = run.budget.size if run.budget and known else ""
        rows.append([run.method, run.env, run.seed, run.score, steps, *map(run.info.get, keys)])
    return _csv(rows)


def _mean(values: list[float]) -> Cell | None:
    """The mean over seeds, or None unless all have a value."""
    if not values or any(map(math.isnan, values)):
        return None
    return Cell(math.fsum(values) / len(values), *mean_interval(values) or ())


def _cell(estimate: Estimate) -> Cell:
    return Cell(*map(float, estimate))


def _shown(cells: list[Cell | None]) -> list[str]:
    return [str(cell or "") for cell in cells]


def _markdown(name: str) -> str:
    # An underscore within a word is no emphasis.
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(name.split()))


def _latex(name: str) -> str:
    return " ".join(name.split()).translate(_LATEX).replace("--", "-{}-")


def _csv(rows: Sequence[Sequence[object]]) -> str:
    def safe(cell: object) -> object:
        if isinstance(cell, float) and math.isnan(cell):
            return ""
        return escaped(cell) if isinstance(cell, str) else cell

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(safe, x) for x in rows)
    return text.getvalue()

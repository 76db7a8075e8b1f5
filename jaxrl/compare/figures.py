"""A comparison's figures of aggregates, improvements and profiles."""

from pathlib import Path

import numpy as np

from jaxrl.compare.comparison import Comparison
from jaxrl.figures.curves import Chart, MeanCurve
from jaxrl.figures.estimates import draw_intervals, draw_matrix
from jaxrl.figures.style import Lines, Style

MAX_PAIRS = 28  # those of eight methods. More are drawn as a matrix


def draw_figures(comparison: Comparison, style: Style, lines: Lines, out: Path, kind: str) -> None:
    """Draws the figures into `out`, as png or pdf."""
    methods, label, rows = list(comparison.cells), comparison.scale.label, comparison.aggregates
    panels = {name: [rows[x][name] for x in methods] for name in comparison.statistics}
    colours = [lines[method]["color"] for method in methods]
    draw_intervals(panels, methods, colours, label, out / f"aggregates.{kind}")
    pairs, path = comparison.improvements, out / f"improvement.{kind}"
    if len(pairs) > MAX_PAIRS:
        _improvement_matrix(comparison, path)
    elif pairs:
        names, colours = [" > ".join(x) for x in pairs], [lines[x]["color"] for x, _ in pairs]
        draw_intervals({"": [*pairs.values()]}, names, colours, "probability of improvement", path)
    profiles = {
        method: {"": MeanCurve(comparison.thresholds, *estimate)}
        for method, estimate in comparison.profiles.items()
    }
    Chart(profiles, label, "share of runs above it").draw(style, lines, out / f"profiles.{kind}")


def _improvement_matrix(comparison: Comparison, path: Path) -> None:
    """The best method comes first. The intervals are left to the table."""
    names = sorted(comparison.cells, key=lambda x: -comparison.aggregates[x]["IQM"].value)
    chances = np.full((len(names), len(names)), 0.5)
    for pair, estimate in comparison.improvements.items():
        ours, theirs = map(names.index, pair)
        chances[ours, theirs], chances[theirs, ours] = estimate.value, 1 - estimate.value
    draw_matrix(chances, names, "probability that the row improves on the column", path)

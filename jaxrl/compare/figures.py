"""A comparison's figures. A method has the same colour and dashes in all of them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxrl.compare.comparison import Comparison
from jaxrl.compare.curves import Curves, MeanCurve
from jaxrl.compare.statistics import Estimate
from jaxrl.compare.style import Style, width_of
from jaxrl.evaluation.plots import drawing, shorten_counts

MAX_PAIRS = 28  # those of eight methods. More are drawn as a matrix
FEW_POINTS = 25  # are marked

Lines: TypeAlias = Mapping[str, Mapping[str, str]]  # each method's colour and dashes


def draw_figures(comparison: Comparison, style: Style, lines: Lines, out: Path, kind: str) -> None:
    """Draws the aggregates, improvements and profiles into `out`, as png or pdf."""
    methods = list(comparison.cells)
    panels = {
        name: [row[name] for row in comparison.aggregates.values()]
        for name in comparison.statistics
    }
    path = out / f"aggregates.{kind}"
    _intervals(panels, methods, [lines[x] for x in methods], comparison.scale.label, path)
    if len(pairs := comparison.improvements) > MAX_PAIRS:
        _improvement_matrix(comparison, out / f"improvement.{kind}")
    elif pairs:
        names, path = [" > ".join(pair) for pair in pairs], out / f"improvement.{kind}"
        firsts = [lines[method] for method, _ in pairs]
        _intervals({"": list(pairs.values())}, names, firsts, "probability of improvement", path)
    profiles = {
        method: {"": MeanCurve(comparison.thresholds, *estimate)}
        for method, estimate in comparison.profiles.items()
    }
    axes = comparison.scale.label, "share of runs above it"
    draw_curves(profiles, axes, style, lines, out / f"profiles.{kind}")


def draw_curves(
    means: Mapping[str, Mapping[str, MeanCurve]],
    labels: tuple[str, str],
    style: Style,
    lines: Lines,
    path: Path,
    seeds: Curves | None = None,
) -> None:
    """Draws each method's curve in a panel for each environment, with its band or its `seeds`."""
    seeds = seeds if style.band == "seeds" else None
    envs, drawn = sorted({env for row in means.values() for env in row}), {}
    columns = min(len(envs), max(3, math.isqrt(len(envs))))
    rows = math.ceil(len(envs) / columns)
    width, height = (5, 3.4) if len(envs) == 1 else (3.4 * columns, 2.7 * rows)
    with drawing(path, *style.with_legend(width, height, means)) as figure:
        for index, env in enumerate(envs):
            axes = figure.add_subplot(rows, columns, index + 1)
            for method, row in means.items():
                if curve := row.get(env):
                    colour, marker = lines[method]["color"], "." * (len(curve.x) <= FEW_POINTS)
                    [drawn[method]] = axes.plot(curve.x, curve.y, marker=marker, **lines[method])
                    for run in seeds[method][env] if seeds else []:
                        axes.plot(*run, color=colour, linewidth=0.6, alpha=0.4)
                    if not seeds and style.band != "none":
                        band = curve.x, curve.low, curve.high
                        axes.fill_between(*band, color=colour, alpha=0.2, linewidth=0)
            axes.set_title(env, fontsize="medium")
            axes.set_xlabel("minutes" if labels[0] == "time" else labels[0])
            axes.set_ylabel("" if index % columns else labels[1])
            if style.log_x and labels[0] in ("steps", "episodes", "time"):
                axes.set_xscale("log")
            if labels[0] in ("steps", "episodes"):
                shorten_counts(axes.xaxis)
        style.add_legend(figure, {method: drawn[method] for method in means})


def _intervals(
    panels: Mapping[str, list[Estimate]],
    names: list[str],
    styles: list[Any],
    label: str,
    path: Path,
) -> None:
    width = width_of(names) + max(2.2 * len(panels), 4)
    with drawing(path, width, 1.1 + 0.35 * len(names)) as figure:
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, estimates) in zip(grid, panels.items(), strict=True):
            value, low, high = np.array(estimates).T
            places, colours = np.arange(len(names)), [style["color"] for style in styles]
            axes.hlines(places, low, high, colours, linewidth=12, alpha=0.7)
            axes.vlines(value, places - 0.3, places + 0.3, "black")
            axes.set(title=title, yticks=places, yticklabels=names, ylim=(len(names) - 0.5, -0.5))
            if not title:  # a probability
                axes.set_xlim(-0.02, 1.02)
                axes.axvline(0.5, color="grey", linestyle=":")
        figure.supxlabel(label, fontsize="medium")


def _improvement_matrix(comparison: Comparison, path: Path) -> None:
    """The best method comes first. The intervals are left to the table."""
    names = sorted(comparison.cells, key=lambda x: -comparison.aggregates[x]["IQM"].value)
    chances = np.full((len(names), len(names)), 0.5)
    for pair, estimate in comparison.improvements.items():
        ours, theirs = map(names.index, pair)
        chances[ours, theirs], chances[theirs, ours] = estimate.value, 1 - estimate.value
    side, places = width_of(names) + 2 + 0.17 * len(names), range(len(names))
    with drawing(path, side + 1, side) as figure:
        axes = figure.add_subplot()
        image = axes.imshow(chances, cmap="RdBu", vmin=0, vmax=1)
        axes.set_xticks(places, names, rotation=90)
        axes.set_yticks(places, names)
        axes.grid(False)
        figure.colorbar(image, label="probability that the row improves on the column", shrink=0.8)

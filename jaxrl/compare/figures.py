"""A comparison's figures. A method has the same colour and dashes in all of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.compare.comparison import AGGREGATES, Comparison
from jaxrl.compare.results import Cells, envs_of
from jaxrl.compare.statistics import Estimate
from jaxrl.evaluation.plots import drawing, moving_average
from jaxrl.evaluation.result import mean_interval

CURVE_POINTS = 200
MAX_PAIRS = 28  # those of eight methods. More are drawn as a matrix
INCHES_PER_LETTER = 0.09


def draw_figures(comparison: Comparison, out: Path, kind: str, window: int) -> None:
    """Draws the curves, aggregates, improvements and profiles into `out`, as png or pdf."""
    styles = {
        method: {"color": f"C{index % 10}", "linestyle": ["-", "--", ":", "-."][index // 10 % 4]}
        for index, method in enumerate(comparison.cells)
    }
    if logged := _with_episodes(comparison.cells):
        for name in "steps", "time":
            _curves(logged, name, window, styles, out / f"curves-{name}.{kind}")
    panels = {name: [row[name] for row in comparison.aggregates.values()] for name in AGGREGATES}
    path = out / f"aggregates.{kind}"
    _intervals(panels, list(styles), list(styles.values()), comparison.scale.label, path)
    if len(pairs := comparison.improvements) > MAX_PAIRS:
        _improvement_matrix(comparison, out / f"improvement.{kind}")
    elif pairs:
        names, path = [" > ".join(pair) for pair in pairs], out / f"improvement.{kind}"
        firsts = [styles[method] for method, _ in pairs]
        _intervals({"": list(pairs.values())}, names, firsts, "probability of improvement", path)
    _profiles(comparison, styles, out / f"profiles.{kind}")


def mean_curve(runs: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, Estimate]:
    """Averages the runs' (x, y) curves over the span that all cover, so no point lacks a seed."""
    end = min(x[-1] for x, _ in runs)
    grid = np.unique(np.linspace(min(max(x[0] for x, _ in runs), end), end, CURVE_POINTS))
    values = np.array([np.interp(grid, x, y) for x, y in runs])
    bounds = np.array([mean_interval(x) or (np.nan, np.nan) for x in values.T.tolist()])
    return grid, Estimate(values.mean(0), *bounds.T)


def _with_episodes(cells: Cells) -> Cells:
    kept = {
        method: {env: runs for env, runs in row.items() if all(run.episodes for run in runs)}
        for method, row in cells.items()
    }
    return {method: row for method, row in kept.items() if row}


def _curves(cells: Cells, along: str, window: int, styles: Mapping[str, Any], path: Path) -> None:
    envs, lines = envs_of(cells), {}
    columns = min(len(envs), max(3, math.isqrt(len(envs))))
    rows = math.ceil(len(envs) / columns)
    width = max(3.4 * columns, _width_of(cells) + 1)
    legend_columns = int(width // (_width_of(cells) + 0.8))
    with drawing(path, width, 2.7 * rows + 0.25 * math.ceil(len(cells) / legend_columns)) as figure:
        for index, env in enumerate(envs, 1):
            axes = figure.add_subplot(rows, columns, index)
            for method, row in cells.items():
                if logs := [run.episodes for run in row.get(env, []) if run.episodes]:
                    xs = [log.steps if along == "steps" else log.seconds / 60 for log in logs]
                    ys = [moving_average(log.returns, window) for log in logs]
                    curve = mean_curve(list(zip(xs, ys, strict=True)))
                    lines[method] = _band(axes, *curve, styles[method])
            axes.set(title=env, xlabel="steps" if along == "steps" else "minutes")
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))
        figure.supylabel("training return", fontsize="medium")
        _legend(figure, lines, legend_columns)


def _intervals(
    panels: Mapping[str, list[Estimate]],
    names: list[str],
    styles: list[Any],
    label: str,
    path: Path,
) -> None:
    width = _width_of(names) + max(2.2 * len(panels), 4)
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
    side, places = _width_of(names) + 2 + 0.17 * len(names), range(len(names))
    with drawing(path, side + 1, side) as figure:
        axes = figure.add_subplot()
        image = axes.imshow(chances, cmap="RdBu", vmin=0, vmax=1)
        axes.set_xticks(places, names, rotation=90)
        axes.set_yticks(places, names)
        axes.grid(False)
        figure.colorbar(image, label="probability that the row improves on the column", shrink=0.8)


def _profiles(comparison: Comparison, styles: Mapping[str, Any], path: Path) -> None:
    columns = math.ceil(len(styles) / 12)
    width = max(5, columns * (_width_of(styles) + 1))
    with drawing(path, width, 3.4 + 0.25 * math.ceil(len(styles) / columns)) as figure:
        axes = figure.add_subplot()
        lines = {
            method: _band(axes, comparison.thresholds, estimate, styles[method])
            for method, estimate in comparison.profiles.items()
        }
        axes.set(xlabel=comparison.scale.label, ylabel="share of runs above it", ylim=(-0.02, 1.02))
        _legend(figure, lines, columns)


def _band(axes: Any, x: np.ndarray, estimate: Estimate, style: Any) -> Any:
    axes.fill_between(x, estimate.low, estimate.high, color=style["color"], alpha=0.2, linewidth=0)
    return axes.plot(x, estimate.value, marker="." * (len(x) == 1), **style)[0]


def _legend(figure: Any, lines: Mapping[str, Any], columns: int) -> None:
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False)


def _width_of(names: Iterable[str]) -> float:
    return INCHES_PER_LETTER * max(map(len, names))

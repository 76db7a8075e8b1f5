"""Figures of methods' estimates: bars for intervals, and a matrix of probabilities."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxrl.figures.canvas import drawing
from jaxrl.figures.style import width_of


def draw_intervals(
    panels: Mapping[str, Sequence[Sequence[float]]],
    names: list[str],
    colours: list[str],
    label: str,
    path: Path,
) -> None:
    """Draws each name's value, low and high in each panel. One without a title is a probability."""
    width = width_of(names) + max(2.2 * len(panels), 4)
    with drawing(path, width, 1.1 + 0.35 * len(names)) as figure:
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, estimates) in zip(grid, panels.items(), strict=True):
            value, low, high = np.array(estimates).T
            places = np.arange(len(names))
            axes.hlines(places, low, high, colours, linewidth=12, alpha=0.7)
            axes.vlines(value, places - 0.3, places + 0.3, "black")
            axes.set(title=title, yticks=places, yticklabels=names, ylim=(len(names) - 0.5, -0.5))
            if not title:
                axes.set_xlim(-0.02, 1.02)
                axes.axvline(0.5, color="grey", linestyle=":")
        figure.supxlabel(label, fontsize="medium")


def draw_matrix(chances: np.ndarray, names: list[str], label: str, path: Path) -> None:
    """Draws a probability for each pair of names."""
    side, places = width_of(names) + 2 + 0.17 * len(names), range(len(names))
    with drawing(path, side + 1, side) as figure:
        axes = figure.add_subplot()
        image = axes.imshow(chances, cmap="RdBu", vmin=0, vmax=1)
        axes.set_xticks(places, names, rotation=90)
        axes.set_yticks(places, names)
        axes.grid(False)
        figure.colorbar(image, label=label, shrink=0.8)

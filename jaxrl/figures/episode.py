"""One episode's numbers over time, under a strip of its images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.figures.canvas import drawing
from jaxrl.spaces.shapes import as_image

MAX_LINES, MAX_LEGEND = 32, 8
STRIP = 8  # images shown of an episode


def draw_episode(
    title: str, groups: Mapping[str, dict[str, np.ndarray]], images: np.ndarray | None, path: Path
) -> None:
    """Draws a panel for each group, with a line for each of its columns."""
    count = len(groups) + (images is not None)
    with drawing(path, 9, 1.9 * count) as figure:
        panels = list(figure.subplots(count, squeeze=False, sharex=True)[:, 0])
        panels[0].set_title(title)
        panels[-1].set_xlabel("step")
        if images is not None:
            _film_strip(panels.pop(0), images)
        for axes, (group, columns) in zip(panels, groups.items(), strict=True):
            names = list(columns)[:MAX_LINES]
            for column in (columns[name] for name in names):
                steps = "default" if column.dtype.kind == "f" else "steps-post"
                axes.plot(column, linewidth=0.8, drawstyle=steps)
            axes.set_ylabel(group + (f", first {MAX_LINES}" if len(columns) > MAX_LINES else ""))
            if 1 < len(names) <= MAX_LEGEND:
                labels = [name.removeprefix(f"{group}.") for name in names]
                axes.legend(labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _film_strip(axes: Any, images: np.ndarray) -> None:
    """A few observations, each over the time when it was made."""
    width = len(images) / STRIP
    for index in range(STRIP):
        image = np.asarray(as_image(images[int((index + 0.5) * width)][None]))[0]
        image = image if image.shape[-1] == 3 else image[..., -1]
        extent = index * width, (index + 0.98) * width, 0, 1
        axes.imshow(image, extent=extent, aspect="auto", cmap="gray")
    axes.set(ylabel="observations", yticks=[], xlim=(0, len(images)))
    axes.grid(False)

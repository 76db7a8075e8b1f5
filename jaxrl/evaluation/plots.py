"""What all figures share, the scores of checkpoints, and one episode over time."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.errors import require
from jaxrl.evaluation.episodes import Episode
from jaxrl.evaluation.result import CurvePoint
from jaxrl.evaluation.trajectories import step_arrays, vector_columns
from jaxrl.process.console import say
from jaxrl.runs.files import write_output
from jaxrl.runs.trees import by_name
from jaxrl.spaces.shapes import as_image, image_axes

MAX_LINES, MAX_LEGEND = 32, 8
STRIP = 8  # images shown of an episode
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are users' text, in which a dollar sign is no formula
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "axes.grid": True,
    "grid.alpha": 0.3,
}


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yields a figure of this many inches, which replaces `path` when it is drawn."""
    import matplotlib
    from matplotlib.figure import Figure

    kind = path.suffix.lower()[1:]
    require(kind in ("png", "pdf"), f"A plot is a .png or a .pdf file, not {path}.")
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        figure = Figure((width, height), dpi=120, layout="constrained")
        yield figure
        figure.savefig(content := io.BytesIO(), format=kind)
    for warning in caught:
        if str(warning.message).startswith("Glyph"):
            _warn_of_the_font()
        else:
            warnings.warn(warning.message, stacklevel=1)
    write_output(path, content.getvalue(), replace=True)


@cache  # once
def _warn_of_the_font() -> None:
    say(
        "Warning: the font lacks some letters of these names, which show as boxes. Name another "
        "as font.family in a matplotlibrc file."
    )


@contextmanager
def _panels(path: Path, count: int, height: float) -> Iterator[list[Any]]:
    with drawing(path, 9, height * count) as figure:
        yield list(figure.subplots(count, squeeze=False, sharex=True)[:, 0])


def _legend(axes: Any, lines: dict[str, Any]) -> None:
    if 1 < len(lines) <= MAX_LEGEND:
        axes.legend(
            lines.values(), lines, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
        )


def shorten_counts(axis: Any) -> None:
    """Makes an axis read 10k and 1.5M, on ticks few enough for those to fit."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    if axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
    axis.set_major_formatter(EngFormatter(sep=""))


def plot_scores(curve: Sequence[CurvePoint], env: str, path: Path) -> None:
    """Draws the checkpoints' mean returns, logged sums, and success rates if there is a goal."""
    steps, has_goal = [point.step for point in curve], curve[0].success_rate is not None
    means = {"mean return": [(x.step, x.mean_return, x.interval) for x in curve]}
    for point in curve:
        for key, x in point.info.items():
            means.setdefault(f"info/{key}", []).append((point.step, x.mean, x.interval))
    with _panels(path, len(means) + has_goal, 3.5) as panels:
        for axes, (name, points) in zip(panels, means.items(), strict=False):
            places, values, intervals = zip(*points, strict=True)
            axes.plot(places, values, marker="o")
            bounds = np.array([x or (np.nan, np.nan) for x in intervals])
            axes.fill_between(places, *bounds.T, alpha=0.2)
            axes.set_ylabel(f"{name}, 95% interval")
        panels[0].set_title(env)
        if has_goal:
            panels[-1].plot(steps, [point.success_rate for point in curve], marker="o")
            panels[-1].set(ylabel="success rate", ylim=(-0.03, 1.03))
        panels[-1].set_xlabel("steps")
        shorten_counts(panels[-1].xaxis)


def plot_episode(episode: Episode, path: Path) -> None:
    """Draws an episode's observations, actions, rewards and the agent's extras over time."""
    arrays = step_arrays(episode)
    observed = by_name({"observations": arrays["observations"]})
    images = [x for x in observed.values() if image_axes(x.shape[1:])]
    flat = {k: x.reshape(len(x), -1) for k, x in observed.items() if not image_axes(x.shape[1:])}
    groups = {
        "observations": vector_columns(flat),
        "actions": vector_columns({"actions": episode.actions}),
        "reward": {"reward": episode.rewards},
        "cumulative reward": {"sum": np.cumsum(episode.rewards)},
        **{name: vector_columns({name: x}) for name, x in episode.extras.items()},
    }
    groups = {title: columns for title, columns in groups.items() if columns}
    with _panels(path, len(groups) + bool(images), 1.9) as panels:
        panels[0].set_title(f"episode {episode.number}, return {episode.score:g}")
        panels[-1].set_xlabel("step")
        if images:
            _film_strip(panels.pop(0), images[0])
        for axes, (title, columns) in zip(panels, groups.items(), strict=True):
            lines = {
                name.removeprefix(f"{title}."): axes.plot(
                    column,
                    linewidth=0.8,
                    drawstyle="default" if column.dtype.kind == "f" else "steps-post",
                )[0]
                for name, column in list(columns.items())[:MAX_LINES]
            }
            axes.set_ylabel(title + (f", first {MAX_LINES}" if len(columns) > MAX_LINES else ""))
            _legend(axes, lines)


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

"""Frames streamed into mp4, GIF and PNG files."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.errors import RunError
from jaxrl.evaluation.episodes import Episode, EpisodeRunner
from jaxrl.evaluation.frames import replay, require_size, tiled
from jaxrl.evaluation.options import VideoOptions
from jaxrl.runs.files import as_json
from jaxrl.runs.folder import RESULT_VERSION

MAX_GRID = 36  # episodes, each with a pool of its own
GIF_RATE = 50  # browsers slow down a quicker one
# One palette for all frames would make ffmpeg hold them all.
_GIF_FILTER = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"


class Clip(NamedTuple):
    """An episode to render, with the runner and the checkpoint's step that produced it."""

    runner: EpisodeRunner
    episode: Episode
    step: int


def chosen(episodes: Sequence[Episode], which: str) -> Sequence[Episode]:
    """Selects the episodes to render: all, or the first, best, median or worst."""
    if which == "all":
        return episodes
    ranked = sorted(episodes, key=lambda episode: episode.score)
    median = ranked[(len(ranked) - 1) // 2]
    return [{"first": episodes[0], "worst": ranked[0], "median": median, "best": ranked[-1]}[which]]


def write_video(clips: Sequence[Clip], stem: Path, fps: float, options: VideoOptions) -> Path:
    """Writes the clips as one tiled video, and a JSON file about them. Returns the video's path."""
    path = stem.with_suffix(f".{options.video_format}")
    videos = [replay(clip.runner.task, clip.episode, options) for clip in clips]
    frames = tiled(videos) if len(videos) > 1 else videos[0]
    try:
        encode(_also_as_png(frames, stem) if options.frames else frames, path, fps)
    finally:
        for video in videos:
            video.close()
    first, *others = (
        {
            "env": runner.task.env,
            "checkpoint": step,
            "seed": runner.seed,
            "episode": episode.number,
            "score": episode.score,
            "length": len(episode.actions),
        }
        for runner, episode, step in clips
    )
    about = {"format_version": RESULT_VERSION, "fps": fps, **first, "others": others}
    stem.with_suffix(".json").write_bytes(as_json(about))
    return path


def encode(frames: Iterator[np.ndarray], path: Path, fps: float) -> None:
    """Streams frames through ffmpeg into an mp4 or a GIF, as the path's suffix says."""
    import imageio_ffmpeg
    import mediapy  # takes seconds

    mediapy.set_ffmpeg(imageio_ffmpeg.get_ffmpeg_exe())
    first, gif = _even_sided(next(frames)), path.suffix == ".gif"
    require_size(*first.shape[:2])
    every = math.ceil(fps / GIF_RATE) if gif else 1
    settings: dict[str, Any] = {"codec": "gif", "ffmpeg_args": ["-vf", _GIF_FILTER]} if gif else {}
    partial = path.with_name(f".partial.{path.name}")  # ffmpeg reads the format from the ending
    try:
        with mediapy.VideoWriter(
            partial.resolve(), first.shape[:2], fps=fps / every, **settings
        ) as out:
            out.add_image(first)
            for time, frame in enumerate(frames, 1):
                if time % every == 0:
                    out.add_image(_even_sided(frame))
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        raise RunError(f"Could not write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def _also_as_png(frames: Iterator[np.ndarray], folder: Path) -> Iterator[np.ndarray]:
    from PIL import Image

    folder.mkdir()
    for time, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{time:05}.png", compress_level=1)
        yield frame


def _even_sided(frame: np.ndarray) -> np.ndarray:
    """Pads a frame to even sides. Odd ones need a colour format that many players refuse."""
    height, width, _ = frame.shape
    return np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")

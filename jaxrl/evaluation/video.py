"""Draws a scored episode by replaying its seed and actions."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np

from jaxrl.envs.make import make_pool
from jaxrl.envs.task import Task
from jaxrl.errors import RunError
from jaxrl.evaluation.episodes import Played
from jaxrl.training.display import say


def require_drawable(task: Task) -> None:
    with closing(make_pool(task, [0], render=True)) as pool:
        pool.reset()
        pool.render()


def write_video(task: Task, episode: Played, path: Path, fps: float | None) -> None:
    """H.264, with a frame for the start and one for each step, streamed to disk."""
    import imageio_ffmpeg
    import mediapy  # takes seconds

    mediapy.set_ffmpeg(imageio_ffmpeg.get_ffmpeg_exe())
    with closing(make_pool(task, [episode.env_seed], render=True)) as pool:
        pool.reset()
        frame, score = _even_sided(pool.render()), 0.0
        try:
            with mediapy.VideoWriter(
                path.resolve(), frame.shape[:2], fps=fps or pool.frame_rate()
            ) as writer:
                writer.add_image(frame)
                for action in episode.actions:
                    score += float(pool.step(action[None]).score[0])
                    writer.add_image(_even_sided(pool.render()))
        except (OSError, RuntimeError) as error:
            raise RunError(f"Could not write {path}: {error}") from error
    if not math.isclose(score, episode.score, rel_tol=1e-4, abs_tol=1e-4):
        say(
            f"Warning: {path.name} shows a score of {score:g}, not {episode.score:g}. "
            "The environment does not repeat itself from its seed."
        )


def _even_sided(frame: np.ndarray) -> np.ndarray:
    """Odd sides would need a colour format that many players refuse."""
    height, width, _ = frame.shape
    return np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")

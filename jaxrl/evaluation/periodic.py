"""Scores and videos during training. They draw on no stream of the run, so they change nothing."""

import itertools
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from jaxrl.core import Agent
from jaxrl.errors import RunError
from jaxrl.evaluation import video
from jaxrl.evaluation.controller import Controller, make_controller
from jaxrl.evaluation.drivers import Pilot
from jaxrl.evaluation.episodes import Arena
from jaxrl.evaluation.frames import frame_rate, replay
from jaxrl.evaluation.options import VideoOptions
from jaxrl.evaluation.result import summarise
from jaxrl.training.config import Config
from jaxrl.training.display import say
from jaxrl.training.hooks import Progress
from jaxrl.training.journal import is_finished

SEED = 1  # not the evaluator's default, so that a later score of the best is not flattered
PREVIEW_FRAMES, PREVIEW_SIDE = 300, 256  # of the GIF that TensorBoard keeps


class Periodic:
    def __init__(self, config: Config[Any], agent: Agent) -> None:
        self._config, self._agent = config, agent
        self._controller: Controller | None = None
        self._before: tuple[int, int] | None = None
        films = config.video_every or config.video_every_episodes
        self._fps = frame_rate(config, "fast") if films else 0.0

    def __call__(self, progress: Progress) -> None:
        config, now = self._config, (progress.step, progress.episodes)
        before, self._before = self._before or now, now

        def due(unit: int, interval: int | None) -> bool:
            return bool(
                interval and (now[0] == 0 or now[unit] // interval > before[unit] // interval)
            )

        with progress.journal.off_the_clock():
            last = config.evaluate_every and is_finished(config, progress.journal.record)
            if last or due(0, config.evaluate_every):
                self._score(progress)
            if due(0, config.video_every) or due(1, config.video_every_episodes):
                try:
                    self._film(progress)
                except RunError as error:  # Ctrl-C ends ffmpeg too, and the run still has to save
                    say(f"Warning: {error}")

    def _current(self, progress: Progress) -> tuple[Controller, Arena]:
        self._controller = replace(
            self._controller
            or make_controller(self._config, self._agent, progress.policy, 0, "auto"),
            policy=progress.policy,
            step=progress.step,
        )
        return self._controller, Arena.of(self._controller.task, None, seed=SEED)

    def _score(self, progress: Progress) -> None:
        controller, arena = self._current(progress)
        episodes = list(arena.play(Pilot(controller, SEED), range(self._config.evaluate_episodes)))
        result = summarise(controller, arena, episodes)
        names = "mean_return", "median_return", "std_return", "success_rate"
        progress.journal.add_evaluation(
            {name: value for name in names if (value := getattr(result, name)) is not None}
        )

    def _film(self, progress: Progress) -> None:
        controller, arena = self._current(progress)
        [episode] = arena.play(Pilot(controller, SEED), [0])
        stem = progress.run_dir / "videos" / f"step-{progress.step}"
        stem.parent.mkdir(exist_ok=True)
        take = video.Take(arena, episode, progress.step)
        path = video.write_video([take], stem, self._fps, VideoOptions(overlay=True))
        preview = stem.with_suffix(".gif")
        with closing(replay(arena.task, episode, VideoOptions())) as frames:
            video.encode(map(_shrunk, itertools.islice(frames, PREVIEW_FRAMES)), preview, self._fps)
        progress.journal.add_video(path, preview)
        preview.unlink()


def _shrunk(frame: np.ndarray) -> np.ndarray:
    stride = -(-max(frame.shape) // PREVIEW_SIDE)
    return frame[::stride, ::stride]

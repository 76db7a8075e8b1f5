"""Scores and videos during training. They draw on no stream of the run, so they change nothing."""

import itertools
from collections.abc import Callable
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
from jaxrl.training.journal import crossed, is_finished

SEED = 1  # not the evaluator's default, so that a later score of the best is not flattered
PREVIEW_FRAMES, PREVIEW_SIDE = 300, 256  # of the GIF that TensorBoard keeps


class Periodic:
    def __init__(self, config: Config[Any], agent: Agent) -> None:
        self._config, self._agent = config, agent
        self._controller: Controller | None = None
        self._episodes: int | None = None  # at the call before
        films = config.video_every or config.video_every_episodes
        self._fps = frame_rate(config, "fast") if films else 0.0

    def __call__(self, progress: Progress) -> None:
        config, step, episodes = self._config, progress.step, progress.episodes
        first_call, episodes_before = self._episodes is None, self._episodes or 0
        self._episodes = episodes
        # A score that a signal cut short is made up for at the resume.
        step_before = step - self._agent.plan.rollout_length * config.num_envs
        if config.evaluate_every and (
            (crossed(step_before, step, config.evaluate_every) and progress.evaluation is None)
            or is_finished(config, progress.journal.record)
            or step == 0
        ):
            self._aside(self._score, progress)
        if self._fps and (
            step == 0
            if first_call
            else crossed(step_before, step, config.video_every)
            or crossed(episodes_before, episodes, config.video_every_episodes)
        ):
            try:
                self._aside(self._film, progress)
            except RunError as error:  # without ffmpeg, the run still goes on
                say(f"Warning: {error}")

    def _aside(self, work: Callable[[Progress], None], progress: Progress) -> None:
        with progress.journal.off_the_clock():
            progress.stop.unless_asked(lambda: work(progress))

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

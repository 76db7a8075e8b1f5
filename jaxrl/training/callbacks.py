"""Code that watches the loop: users' callbacks, periodic scores and videos, and the profiler."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxrl.config import Config
from jaxrl.core import PyTree
from jaxrl.errors import RunError
from jaxrl.evaluation import video
from jaxrl.evaluation.episodes import EpisodeRunner
from jaxrl.evaluation.frames import frame_rate, replay
from jaxrl.evaluation.inference import InferencePolicy, make_inference_policy
from jaxrl.evaluation.options import VideoOptions
from jaxrl.evaluation.players import PolicyPlayer
from jaxrl.evaluation.result import summarise
from jaxrl.evaluation.stuck import play_unstuck
from jaxrl.process.console import say
from jaxrl.process.signals import StopRequest
from jaxrl.training.metrics import Logger, crossed, is_finished
from jaxrl.training.run import folder_for
from jaxrl.training.setup import Setup

SEED = 1  # not the evaluator's default, so that a later score of the best is not flattered
PREVIEW_FRAMES, PREVIEW_SIDE = 300, 256  # of the GIF that TensorBoard keeps
PROFILE_SECONDS = 1.0  # or one whole rollout and its updates, if they take longer


@dataclass(frozen=True)
class Progress:
    """A run at its start, or after a rollout and its updates."""

    run_dir: Path
    step: int
    episodes: int
    mean_return: float | None  # of the last 100 training episodes
    metrics: dict[str, float]  # of the latest update
    evaluation: float | None  # the mean return of a periodic evaluation at this very step
    logger: Logger = field(repr=False)
    stop: StopRequest = field(repr=False)
    fetch_policy: Callable[[], PyTree] = field(repr=False)

    @property
    def policy(self) -> PyTree:
        """The run's policy, until the next update consumes it."""
        return self.fetch_policy()


Callback: TypeAlias = Callable[[Progress], bool | None]  # True stops the run, which is then saved


def call_back(
    callbacks: Sequence[Callback],
    run_dir: Path,
    logger: Logger,
    stop: StopRequest,
    policy: Callable[[], PyTree],
) -> bool:
    """Calls the callbacks in order, and says whether any stops the run."""
    asked = False
    for callback in callbacks:
        record = logger.record
        counts = record.step, record.episodes, record.score, logger.latest_metrics
        asked |= bool(callback(Progress(run_dir, *counts, record.evaluation, logger, stop, policy)))
    return asked


class Periodic:
    """The callback for scores and videos during training. It uses no random stream of a run.

    One serves all the runs of a `Setup`, so that they share a compiled policy.
    """

    def __init__(self, setup: Setup, configs: Sequence[Config[Any]]) -> None:
        self._setup, config = setup, setup.config
        self._configs = {folder_for(x): x for x in configs}
        self._inference: InferencePolicy | None = None
        self._episodes: dict[Path, int] = {}  # of each run, at the call before
        records = config.video_every or config.video_every_episodes
        self._fps = frame_rate(config, "fast") if records else 0.0

    def __call__(self, progress: Progress) -> None:
        """Scores the policy and records a video of it, if either is due."""
        config, step, episodes = self._setup.config, progress.step, progress.episodes
        episodes_before = self._episodes.get(progress.run_dir)
        self._episodes[progress.run_dir] = episodes
        # A score that a signal cut short is made up for at the resume.
        step_before = step - self._setup.rollout_steps
        if config.evaluate_every and (
            (crossed(step_before, step, config.evaluate_every) and progress.evaluation is None)
            or is_finished(config, progress.logger.record)
            or step == 0
        ):
            self._aside(self._score, progress)
        if self._fps and (
            step == 0
            if episodes_before is None
            else crossed(step_before, step, config.video_every)
            or crossed(episodes_before, episodes, config.video_every_episodes)
        ):
            try:
                self._aside(self._record, progress)
            except RunError as error:  # without ffmpeg, the run still goes on
                say(f"Warning: {error}")

    def _aside(self, work: Callable[[Progress], None], progress: Progress) -> None:
        with progress.logger.off_the_clock():
            progress.stop.unless_asked(lambda: work(progress))

    def _current(self, progress: Progress) -> tuple[InferencePolicy, EpisodeRunner]:
        setup = self._setup
        policy = setup.as_trained(self._configs[progress.run_dir], progress.policy)
        if not self._inference:
            self._inference = make_inference_policy(setup.config, setup.agent, policy, 0, "auto")
        inference = replace(self._inference, policy=policy, step=progress.step)
        return inference, EpisodeRunner.of(inference.task, None, seed=SEED)

    def _score(self, progress: Progress) -> None:
        inference, runner = self._current(progress)
        numbers = range(self._setup.config.evaluate_episodes)
        inference, episodes = play_unstuck(
            inference,
            lambda x: [*runner.play(PolicyPlayer(x, SEED), numbers)],
            progress.mean_return,
        )
        result = summarise(inference, runner, episodes)
        names = "mean_return", "median_return", "std_return", "success_rate"
        progress.logger.add_evaluation(
            {name: value for name in names if (value := getattr(result, name)) is not None}
        )

    def _record(self, progress: Progress) -> None:
        inference, runner = self._current(progress)
        [episode] = runner.play(PolicyPlayer(inference, SEED), [0])
        stem = (progress.logger.folder or progress.run_dir) / "videos" / f"step-{progress.step}"
        stem.parent.mkdir(exist_ok=True)
        clip = video.Clip(runner, episode, progress.step)
        path = video.write_video([clip], stem, self._fps, VideoOptions(overlay=True))
        with (
            TemporaryDirectory() as scratch,
            closing(replay(runner.task, episode, VideoOptions())) as frames,
        ):
            preview = Path(scratch, "preview.gif")
            video.encode(map(_shrunk, itertools.islice(frames, PREVIEW_FRAMES)), preview, self._fps)
            progress.logger.add_video(path, preview)


def _shrunk(frame: np.ndarray) -> np.ndarray:
    stride = -(-max(frame.shape) // PREVIEW_SIDE)
    return frame[::stride, ::stride]


class Profile:
    """Writes a JAX trace into a run folder, of what follows the first update, which compiles."""

    def __init__(self, run_dir: Path | None) -> None:
        """With no folder, it does nothing."""
        self._folder, self._tracing = run_dir and run_dir / "profile", ExitStack()
        self._began: float | None = None

    def after_update(self) -> None:
        """Starts the trace, or ends it once it is long enough."""
        if self._folder and self._began is None:
            self._tracing.callback(say, f"Profile: {self._folder}")
            self._tracing.enter_context(
                jax.profiler.trace(self._folder, create_perfetto_trace=True)
            )
            self._began = time.monotonic()
        elif self._began and time.monotonic() - self._began > PROFILE_SECONDS:
            self.close()

    def close(self) -> None:
        """Ends the trace."""
        self._tracing.close()

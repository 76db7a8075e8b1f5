"""A run's bookkeeping: counts, logs, and when a checkpoint is due."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jaxrl.core import Plan
from jaxrl.envs.spaces import Actions
from jaxrl.runs.checkpoints import Record
from jaxrl.runs.logs import Logs
from jaxrl.runs.trackers import TensorBoard, Tracker, Wandb
from jaxrl.training.actor import Report
from jaxrl.training.config import Config
from jaxrl.training.display import say
from jaxrl.training.tallies import GameTally, MetricTally

RECENT_EPISODES = 100
SLOW_SECONDS = 20  # a signal may not get to wait for such a rollout and update, so each is saved


def spent(config: Config[Any], record: Record) -> tuple[str, int, int]:
    """The budget's unit, how much of it is used, and its size."""
    if config.total_episodes is not None:
        return "episodes", record.episodes, config.total_episodes
    return "steps", record.step, config.total_steps


def is_finished(config: Config[Any], record: Record) -> bool:
    _, done, total = spent(config, record)
    return done >= total


def crossed(before: int, now: int, interval: int | None) -> bool:
    return interval is not None and now // interval > before // interval


class Journal:
    def __init__(
        self,
        run_dir: Path | None,
        config: Config[Any],
        plan: Plan,
        actions: Actions,
        record: Record,
        stack: ExitStack,
    ) -> None:
        """What it opens is closed with `stack`. With no folder, it only counts."""
        self.record = self._logged = self._saved = record
        self._config, self._evaluation = config, record.evaluation
        self._totals: dict[str, float] = {}
        self._recent = deque(record.recent_returns, maxlen=RECENT_EPISODES)
        self.games = GameTally(config.num_envs, plan.restarts)
        self._metrics = MetricTally(actions.space, actions.first)
        self._logs = run_dir and stack.enter_context(closing(Logs(run_dir, record.step)))
        if self._logs and (lost := record.episodes - self._logs.episodes_kept) > 0:
            say(f"Warning: {run_dir}/episodes.csv has lost {lost:,} rows. Restore it from a copy.")
        self._trackers: list[Tracker] = []
        if run_dir and config.tensorboard:
            self._trackers.append(stack.enter_context(closing(TensorBoard(run_dir, record.step))))
        if run_dir and config.wandb.project:
            wandb = Wandb(run_dir, config.wandb, asdict(config))
            self._trackers.append(stack.enter_context(closing(wandb)))
        self._origin = time.monotonic() - record.seconds
        self._start, self._slow, self._waited = record.step, False, 0.0
        self.speed = 0.0  # steps per second since the last row of metrics

    @property
    def score(self) -> float | None:
        """Of the latest periodic evaluation, or else of the recent games."""
        return self.record.score if self._evaluation is None else self._evaluation

    def add(
        self,
        report: Report,
        metrics: list[dict[str, float]],
        totals: dict[str, float],
        waited: float,
    ) -> None:
        """Account for one rollout, the seconds `waited` for it, and its updates."""
        self._waited += waited
        self._totals = totals
        seconds = time.monotonic() - self._origin
        episodes = self.games.add(report, self.record.step)
        if self._logs:
            self._logs.write_episodes(episodes, seconds)
        # The first one compiles.
        self._slow = self.record.step > self._start and seconds - self.record.seconds > SLOW_SECONDS
        self._recent.extend(episode.score for episode in episodes)
        self._metrics.add(metrics, report)
        self.record = Record(
            step=self.record.step + report.score.size,
            episodes=self.record.episodes + len(episodes),
            seconds=seconds,
            recent_returns=tuple(self._recent),
        )
        self.speed = (self.record.step - self._logged.step) / (seconds - self._logged.seconds)
        if crossed(self._logged.step, self.record.step, self._config.log_every):
            self.log()

    def log(self) -> None:
        """Write a row of metrics, unless this step has one."""
        record = self.record
        if record.step == self._logged.step:
            return
        row = {
            "seconds": record.seconds,
            "steps_per_second": self.speed,
            "collect_share": self._waited / (record.seconds - self._logged.seconds),
            "episodes": record.episodes,
        }
        if record.score is not None:
            row["mean_return"] = record.score
        row |= self._totals | self._metrics.take()
        if self._logs:
            self._logs.write_metrics(record.step, row)
        for tracker in self._trackers:
            tracker.write_metrics(record.step, row)
        self._logged, self._waited = record, 0.0

    def add_evaluation(self, scores: dict[str, float]) -> None:
        """A checkpoint is then due, since this policy may be the best."""
        step = self.record.step
        self._evaluation = scores["mean_return"]
        self.record = replace(self.record, evaluation=self._evaluation)
        if self._logs:
            self._logs.write_evaluation(step, scores)
        for tracker in self._trackers:
            tracker.write_metrics(step, {f"evaluation/{name}": x for name, x in scores.items()})
        say(f"Evaluation at step {step:,}: mean return {scores['mean_return']:.2f}")

    def add_video(self, mp4: Path, preview_gif: Path) -> None:
        for tracker in self._trackers:
            tracker.write_video(self.record.step, mp4, preview_gif)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For work that is not training."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._origin += time.monotonic() - began

    def checkpoint_is_due(self) -> bool:
        config = self._config
        interval = config.checkpoint_every or max(config.total_steps // 10, 1)
        return self.record is not self._saved and (
            self._slow
            or self.record.evaluation is not None
            or crossed(self._saved.step, self.record.step, interval)
            or self.record.seconds - self._saved.seconds >= config.checkpoint_seconds
        )

    def take_checkpoint(self) -> Record:
        """The record to save. The intervals start again."""
        if self._logs:
            self._logs.flush_to_disk()
        self._saved = self.record
        return self.record

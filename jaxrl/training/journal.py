"""A run's bookkeeping: counts, logs, the progress display, and when a checkpoint is due."""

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
from jaxrl.training.display import Display, say
from jaxrl.training.tallies import GameTally, MetricTally

RECENT_EPISODES = 100


def spent(config: Config[Any], record: Record) -> tuple[str, int, int]:
    """The budget's unit, how much of it is used, and its size."""
    if config.total_episodes is not None:
        return "episodes", record.episodes, config.total_episodes
    return "steps", record.step, config.total_steps


def is_finished(config: Config[Any], record: Record) -> bool:
    _, done, total = spent(config, record)
    return done >= total


class Journal:
    def __init__(
        self,
        run_dir: Path,
        config: Config[Any],
        plan: Plan,
        actions: Actions,
        record: Record,
        stack: ExitStack,
    ) -> None:
        """What the journal opens is closed with `stack`."""
        self.record = self._logged = self._saved = record
        self._config, self._evaluation = config, record.evaluation
        self._totals: dict[str, float] = {}
        self._recent = deque(record.recent_returns, maxlen=RECENT_EPISODES)
        self._games = GameTally(config.num_envs, plan.restarts)
        self._metrics = MetricTally(actions.space, actions.first)
        self._logs = stack.enter_context(closing(Logs(run_dir, record.step)))
        self._trackers: list[Tracker] = []
        if config.tensorboard:
            self._trackers.append(stack.enter_context(closing(TensorBoard(run_dir, record.step))))
        if config.wandb.project:
            wandb = Wandb(run_dir, config.wandb, asdict(config))
            self._trackers.append(stack.enter_context(closing(wandb)))
        self._display = stack.enter_context(closing(Display(*spent(config, record))))
        self._origin = time.monotonic() - record.seconds

    def add(
        self, report: Report, metrics: list[dict[str, float]], totals: dict[str, float]
    ) -> None:
        """Account for one rollout and its updates."""
        self._totals = totals
        seconds = time.monotonic() - self._origin
        episodes = self._games.add(report, self.record.step)
        self._logs.write_episodes(episodes, seconds)
        self._recent.extend(episode.score for episode in episodes)
        self._metrics.add(metrics, report)
        self.record = Record(
            step=self.record.step + report.score.size,
            episodes=self.record.episodes + len(episodes),
            seconds=seconds,
            recent_returns=tuple(self._recent),
        )
        score = self.record.score if self._evaluation is None else self._evaluation
        self._display.update(spent(self._config, self.record)[1], score, self._speed())
        if self._crossed(self._logged, self._config.log_every):
            self.log()

    def log(self) -> None:
        """Write a row of metrics, unless this step has one."""
        record = self.record
        if record.step == self._logged.step:
            return
        row = {
            "seconds": record.seconds,
            "steps_per_second": self._speed(),
            "episodes": record.episodes,
        }
        if record.score is not None:
            row["mean_return"] = record.score
        row |= self._totals | self._metrics.take()
        self._logs.write_metrics(record.step, row)
        for tracker in self._trackers:
            tracker.write_metrics(record.step, row)
        self._logged = record

    def add_evaluation(self, scores: dict[str, float]) -> None:
        """A checkpoint is then due, since this policy may be the best."""
        step = self.record.step
        self._evaluation = scores["mean_return"]
        self.record = replace(self.record, evaluation=self._evaluation)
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
        yield
        self._origin += time.monotonic() - began

    def take_due_checkpoint(self) -> bool:
        """Whether to save now; if so, the interval starts again."""
        config = self._config
        due = self.record is not self._saved and (
            self.record.evaluation is not None
            or self._crossed(
                self._saved, config.checkpoint_every or max(config.total_steps // 10, 1)
            )
            or self.record.seconds - self._saved.seconds >= config.checkpoint_seconds
        )
        if due:
            self._saved = self.record
        return due

    def _crossed(self, since: Record, interval: int) -> bool:
        return self.record.step // interval > since.step // interval

    def _speed(self) -> float:
        return (self.record.step - self._logged.step) / (self.record.seconds - self._logged.seconds)

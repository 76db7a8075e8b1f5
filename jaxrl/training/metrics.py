"""From what iterations return to a run's counts and logs, and when a checkpoint is due."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.config import Config
from jaxrl.core import PyTree
from jaxrl.envs.convert.actions import Actions
from jaxrl.envs.pool import NO_GOAL
from jaxrl.process.console import as_score, say
from jaxrl.runs.checkpoints import Record
from jaxrl.runs.logs import Episodes, Logs
from jaxrl.runs.trackers import TensorBoard, Tracker, Wandb
from jaxrl.runs.trees import StateDict
from jaxrl.training.rollout import RolloutInfo

MAX_ACTION_ROWS = 32  # larger action spaces log their first entries only
RECENT_EPISODES = 100
SLOW_SECONDS = 20  # a signal may not get to wait for such a rollout and update, so each is saved


class Result(NamedTuple):
    """What one seed's iteration gave, or several in a row."""

    info: RolloutInfo
    metrics: list[dict[str, float]]  # the means of each call that learned
    totals: dict[str, float]  # the source's counts
    waited: float | None  # seconds, for the rollout, if the host can tell
    ended: float  # by time.monotonic


def spent(config: Config[Any], record: Record) -> tuple[str, int, int]:
    """The budget's unit, how much of it is used, and its size."""
    if config.total_episodes is not None:
        return "episodes", record.episodes, config.total_episodes
    return "steps", record.step, config.total_steps


def is_finished(config: Config[Any], record: Record) -> bool:
    """Whether the budget is used up."""
    _, done, total = spent(config, record)
    return done >= total


def crossed(before: int, now: int, interval: int | None) -> bool:
    """Whether a count has passed a multiple of `interval` on its way from `before` to `now`."""
    return interval is not None and now // interval > before // interval


class EpisodeTally:
    """Finds the whole episodes in rollouts, and carries the unfinished ones to the next."""

    def __init__(
        self, num_envs: int, restarts: bool = False, seeds: int = 1, keys: Sequence[str] = ()
    ) -> None:
        """Nothing is carried if each rollout `restarts` the environments."""
        self._restarts, self._keys, zeros = restarts, keys, np.zeros(num_envs)
        # Each seed's scores, lengths and sums of these keys of the info so far.
        self._open = [(zeros, zeros.astype(np.int64), *[zeros] * len(keys))] * seeds

    def add(self, info: RolloutInfo, first_step: int, seed: int = 0) -> Episodes:
        """The episodes that ended, in order. Steps count along each row of environments."""
        width, played = info.score.shape[1], ~info.reset
        # Environment e's nth episode here is number n x B + e. The one that it had open is its 0th.
        earlier = np.cumsum(info.game_over, axis=0)
        numbers = (earlier - info.game_over) * width + np.arange(width)
        every, count = np.append(np.arange(width), numbers), (earlier[-1].max() + 1) * width
        # bincount adds in order, so a sum does not depend on where rollouts were joined.
        logged = (np.where(played, info.logged[key], 0) for key in self._keys)
        sums = [
            np.bincount(every, np.append(so_far, new), count).astype(so_far.dtype)
            for so_far, new in zip(
                self._open[seed], (info.score * played, played, *logged), strict=True
            )
        ]
        if not self._restarts:
            unfinished = earlier[-1] * width + np.arange(width)
            self._open[seed] = tuple(x[unfinished] for x in sums)
        ends, ended = np.flatnonzero(info.game_over), numbers[info.game_over]
        scores, lengths, *totals = (x[ended] for x in sums)
        by_key = dict(zip(self._keys, totals, strict=True))
        return Episodes(first_step + ends + 1, ends % width, scores, lengths, by_key)

    def state_dict(self, seed: int) -> dict[str, PyTree]:
        """The unfinished episodes of the seed at this index."""
        return {"games": self._open[seed]}

    def load_state_dict(self, saved: Sequence[StateDict]) -> None:
        """Restores each seed's `state_dict`."""
        self._open = [x.read("games", self._open[0]) for x in saved]


class MetricTally:
    """Averages the agent's metrics and its actions between two log points."""

    def __init__(self, actions: Actions) -> None:
        self._actions, self._counts_choices = actions, not actions.space.shape
        self._size = actions.space.size if self._counts_choices else math.prod(actions.shape)
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._count, self._sums = 0, np.zeros((2, self._size))

    def add(self, metrics: list[dict[str, float]], info: RolloutInfo, episodes: Episodes) -> None:
        """Counts the metrics of some updates, and the actions and episodes of their rollouts."""
        for key, sums in episodes.info.items():
            if finite := sums[np.isfinite(sums)].tolist():
                self._metrics[f"info/{key}"] += finite
        if len(episodes.length):
            self._metrics["episode_length"] += episodes.length.tolist()
        for update in metrics:
            for name, value in update.items():
                self._metrics[name].append(value)
        if len(judged := info.success[info.game_over & (info.success != NO_GOAL)]):
            self._metrics["success_rate"] += judged.tolist()
        actions = info.action[~info.reset]
        self._count += len(actions)
        if self._counts_choices:
            self._sums[0] += np.bincount(self._actions.choices(actions)[:, 0], minlength=self._size)
        else:
            actions = actions.reshape(len(actions), self._size).astype(np.float64)
            self._sums += actions.sum(axis=0), (actions**2).sum(axis=0)

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        mean, square = self._sums[:, :MAX_ACTION_ROWS] / max(self._count, 1)
        if self._counts_choices:
            columns = {"frequency": mean}
        else:
            columns = {"mean": mean, "std": np.sqrt(np.maximum(square - mean**2, 0))}
        self._metrics.clear()
        self._count, self._sums = 0, np.zeros_like(self._sums)
        return means | {
            f"action/{name}_{index}": float(value)
            for name, column in columns.items()
            for index, value in enumerate(column)
        }


class Logger:
    """Keeps one run's counts, and writes its episodes and metrics to the logs and trackers."""

    def __init__(
        self,
        run_dir: Path | None,
        config: Config[Any],
        actions: Actions,
        record: Record,
        stack: ExitStack,
    ) -> None:
        """What it opens is closed with `stack`. With no folder, it only counts."""
        self.record = self._logged = self._timed = self._saved = record
        self._config, self._evaluation = config, record.evaluation
        self._checkpoint_interval = config.checkpoint_every or max(config.total_steps // 10, 1)
        self._totals: dict[str, float] = {}
        self._recent = deque(record.recent_returns, maxlen=RECENT_EPISODES)
        self.latest_metrics: dict[str, float] = {}
        self._metrics = MetricTally(actions)
        self._logs = run_dir and Logs(run_dir, record.step, config.log_info)
        if self._logs and (lost := record.episodes - self._logs.episodes_kept) > 0:
            say(f"Warning: {run_dir}/episodes.csv has lost {lost:,} rows. Restore it from a copy.")
        self._board = run_dir and config.tensorboard and TensorBoard(run_dir, record.step)
        self._trackers: list[Tracker] = [self._board] if self._board else []
        if run_dir and config.wandb.project:
            self._trackers.append(stack.enter_context(closing(Wandb(run_dir, config))))
        self._origin = time.monotonic() - record.seconds
        self._start, self._slow = record.step, False
        self._waits: list[float] = []
        self._speed = 0.0  # steps per second since the last row of metrics, or the first iteration

    @property
    def score(self) -> float | None:
        """The score of the latest periodic evaluation, or else of the recent episodes."""
        return self.record.score if self._evaluation is None else self._evaluation

    @property
    def folder(self) -> Path | None:
        """Where it writes."""
        return self._logs.run_dir if self._logs else None

    def follow_to(self, run_dir: Path) -> None:
        """Goes on writing in the folder to which its files were moved."""
        for writer in self._logs, self._board:
            if writer:
                writer.run_dir = run_dir

    def add(self, result: Result, episodes: Episodes) -> None:
        """Counts and logs an iteration's result, and the episodes that ended in it."""
        if result.waited is not None:
            self._waits.append(result.waited)
        self._totals, seconds = result.totals, result.ended - self._origin
        if result.metrics:
            self.latest_metrics = result.metrics[-1]
        if self._logs:
            self._logs.write_episodes(episodes, seconds)
        # The first one compiles.
        self._slow = self.record.step > self._start and seconds - self.record.seconds > SLOW_SECONDS
        self._recent.extend(episodes.score[-RECENT_EPISODES:].tolist())
        self._metrics.add(result.metrics, result.info, episodes)
        self.record = Record(
            step=self.record.step + result.info.score.size,
            episodes=self.record.episodes + len(episodes.score),
            seconds=seconds,
            recent_returns=tuple(self._recent),
        )
        self._speed = (self.record.step - self._timed.step) / (seconds - self._timed.seconds)
        if self._timed.step == self._start:
            self._timed = self.record
        if crossed(self._logged.step, self.record.step, self._config.log_every):
            self.log()

    def log(self) -> None:
        """Writes a row of metrics, unless this step has one."""
        record = self.record
        if record.step == self._logged.step:
            return
        row = {
            "seconds": record.seconds,
            "steps_per_second": self._speed,
            "episodes": record.episodes,
        }
        if self._waits:
            row["collect_share"] = sum(self._waits) / (record.seconds - self._logged.seconds)
        if record.score is not None:
            row["mean_return"] = record.score
        row |= self._totals | self._metrics.take()
        if self._logs:
            self._logs.write_metrics(record.step, row)
        for tracker in self._trackers:
            tracker.write_metrics(record.step, row)
        self._logged, self._timed, self._waits = record, record, []

    def add_evaluation(self, scores: dict[str, float]) -> None:
        """Logs a periodic evaluation. A checkpoint is then due, as this policy may be the best."""
        step = self.record.step
        self._evaluation = scores["mean_return"]
        self.record = replace(self.record, evaluation=self._evaluation)
        if self._logs:
            self._logs.write_evaluation(step, scores)
        for tracker in self._trackers:
            tracker.write_metrics(step, {f"evaluation/{name}": x for name, x in scores.items()})
        say(f"Evaluation at step {step:,}: mean return {as_score(scores['mean_return'], 2)}")

    def add_video(self, mp4: Path, preview_gif: Path) -> None:
        """Hands a video to the trackers."""
        for tracker in self._trackers:
            tracker.write_video(self.record.step, mp4, preview_gif)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Leaves the time within it out of the training time."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._origin += time.monotonic() - began

    def checkpoint_is_due(self) -> bool:
        """Whether the steps or the seconds since the last checkpoint call for another."""
        config, interval = self._config, self._checkpoint_interval
        return self.record is not self._saved and (
            self._slow
            or self.record.evaluation is not None
            or crossed(self._saved.step, self.record.step, interval)
            or self.record.seconds - self._saved.seconds >= config.checkpoint_seconds
        )

    def rollouts_to_next_stop(self, rollout_steps: int) -> int:
        """How many rollouts can pass before a checkpoint, a score, a video or the end is due."""
        config, step = self._config, self.record.step
        intervals = filter(
            None, (self._checkpoint_interval, config.evaluate_every, config.video_every)
        )
        steps = min(config.total_steps - step, *(x - step % x for x in intervals))
        return max(-(-steps // rollout_steps), 1)  # a budget in episodes runs past total-steps

    def take_checkpoint(self) -> Record:
        """The record to save. The intervals start again."""
        if self._logs:
            self._logs.flush_to_disk()
        self._saved = self.record
        return self.record

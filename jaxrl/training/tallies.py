"""Turns the actor's reports into whole games and action statistics."""

from collections import defaultdict

import numpy as np

from jaxrl.core import Discrete, Space
from jaxrl.envs.pool import NO_GOAL
from jaxrl.runs.logs import Episode
from jaxrl.training.actor import Report

MAX_ACTION_ROWS = 32  # larger action spaces log their first entries only


class GameTally:
    """Carries unfinished games from one report to the next, unless each rollout `restarts`."""

    def __init__(self, num_envs: int, restarts: bool = False) -> None:
        self._restarts = restarts
        self.open = np.zeros(num_envs), np.zeros(num_envs, np.int64)  # scores and lengths so far

    def add(self, report: Report, first_step: int) -> list[Episode]:
        """The games that ended, in order. Steps count along each row of environments."""
        played, (score_so_far, length_so_far) = ~report.reset, self.open
        scores = score_so_far + np.cumsum(report.score * played, axis=0, dtype=np.float64)
        lengths = length_so_far + np.cumsum(played, axis=0)
        score_before, length_before = np.zeros_like(score_so_far), np.zeros_like(length_so_far)
        episodes = []
        for t, env in np.argwhere(report.game_over).tolist():
            score, length = scores[t, env], lengths[t, env]
            step = first_step + t * len(score_so_far) + env + 1
            episodes.append(
                Episode(
                    step, env, float(score - score_before[env]), int(length - length_before[env])
                )
            )
            score_before[env], length_before[env] = score, length
        if not self._restarts:
            self.open = scores[-1] - score_before, lengths[-1] - length_before
        return episodes


class MetricTally:
    """Averages the agent's metrics and its actions between two log points."""

    def __init__(self, action: Space, first_action: int) -> None:
        self._space, self._first_action = action, first_action
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._count, self._sums = 0, np.zeros((2, action.size))

    def add(self, metrics: list[dict[str, float]], report: Report) -> None:
        for update in metrics:
            for name, value in update.items():
                self._metrics[name].append(value)
        if len(judged := report.success[report.game_over & (report.success != NO_GOAL)]):
            self._metrics["success_rate"] += judged.tolist()
        actions = report.action[~report.reset]
        self._count += len(actions)
        if isinstance(self._space, Discrete):
            self._sums[0] += np.bincount(actions - self._first_action, minlength=self._space.size)
        else:
            actions = actions.reshape(len(actions), self._space.size).astype(np.float64)
            self._sums += actions.sum(axis=0), (actions**2).sum(axis=0)

    def take(self) -> dict[str, float]:
        """The means since the last call."""
        means = {name: sum(values) / len(values) for name, values in self._metrics.items()}
        mean, square = self._sums[:, :MAX_ACTION_ROWS] / max(self._count, 1)
        if isinstance(self._space, Discrete):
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

"""The search: rounds of trials that train from rung to rung, and a rerun of the best.

A rung is a share of the budget. A trial's runs are those of a sweep, whose budget grows.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution

from jaxrl.config import Config
from jaxrl.errors import InputError, RunError
from jaxrl.process.console import as_score, say
from jaxrl.runs.checkpoints import latest_record
from jaxrl.sweeps.grid import Method, as_flag
from jaxrl.sweeps.job_status import JobStatus, log_of, read_job_status, write_job_status
from jaxrl.sweeps.jobs import Job
from jaxrl.sweeps.planning import plan
from jaxrl.sweeps.progress import Budget, evaluation_at
from jaxrl.tuning import choices
from jaxrl.tuning.trials import Search, Trial, preset_flags


@dataclass(frozen=True)
class Ladder:
    """One environment's rungs."""

    env: str
    flags: tuple[str, ...]  # that give it a budget of its own
    unit: str  # of that budget
    steps: list[int]  # the budget at each rung
    horizon: int  # of the schedules, which a rung must not shorten

    @staticmethod
    def up_to(config: Config[Any], env: str, flags: tuple[str, ...], rungs: int) -> "Ladder":
        """Rungs that double up to a config's budget."""
        budget = Budget.of(config)
        steps = [max(budget.size >> x, 1) for x in reversed(range(rungs))]
        return Ladder(env, flags, budget.unit, steps, config.schedule_horizon)

    def flags_at(self, rung: int) -> tuple[str, ...]:
        """The flags that train up to a rung."""
        return f"--total-{self.unit}={self.steps[rung]}", f"--schedule-steps={self.horizon}"


@dataclass(frozen=True)
class Tuner:
    """All that stays the same through a search."""

    base: Method
    ladders: Sequence[Ladder]
    root: Path
    episodes: int | None
    bounds: choices.Bounds
    finish: Callable[[list[Job]], None]  # returns once each job is done or has failed
    check: Callable[[list[Job]], None]  # raises if their scores come from other code
    kept: Mapping[tuple[str, ...], list[str]] = field(default_factory=dict)  # see `kept_flags`

    @property
    def rungs(self) -> int:
        """How often a trial is scored, at most."""
        return len(self.ladders[0].steps)

    def method(self, name: str, values: Mapping[str, Any], *more: str) -> Method:
        """The experiment with these values of the searched flags."""
        words = (word for flag, value in values.items() for word in as_flag(flag, str(value)))
        kept = self.kept.get(preset_flags(values), ())
        return replace(self.base, name=name, flags=(*self.base.flags, *kept, *words, *more))

    def search(
        self,
        record: Search,
        space: Mapping[str, BaseDistribution],
        seeds: Sequence[int],
        count: int,
        per_round: int,
    ) -> None:
        """Goes on until `count` trials have ended, or no setting is left to try."""
        trials = record.trials
        while True:
            if running := [i for i, trial in enumerate(trials) if trial.state == "running"]:
                rung = min(len(trials[i].scores) for i in running)  # one that is retried lags
                self._climb(trials, [i for i in running if len(trials[i].scores) == rung], seeds)
            else:
                wanted = min(per_round, count - len(trials))
                hopeless = record.has_failed and len(trials) >= choices.RANDOM_TRIALS
                if hopeless or wanted < 1:
                    break
                if not (new := choices.suggest(space, trials, self.rungs, wanted, self.bounds)):
                    break
                trials += new
            record.save(self.root)
        if record.has_failed:
            raise RunError(f"Every trial failed. The first: {trials[0].failure}")
        if failed := [str(i) for i, trial in enumerate(trials) if trial.state == "failed"]:
            say(f"Warning: the same command retries the trials that failed: {', '.join(failed)}.")

    def rerun(self, number: int, trial: Trial, seeds: Sequence[int]) -> dict[str, list[float]]:
        """Trains a trial's setting on other seeds, and gives their scores on each environment."""
        jobs = self._plan(number, trial, seeds, "best", [x.flags for x in self.ladders])
        self.finish(jobs)
        self.check(jobs)
        if failure := _failure(jobs):
            raise RunError(f"The best setting failed on a fresh seed. {failure}")
        return _scores(jobs)

    def _plan(
        self,
        number: int,
        trial: Trial,
        seeds: Sequence[int],
        folder: str,
        budgets: Sequence[tuple[str, ...]],
    ) -> list[Job]:
        """A trial's jobs. `budgets` has the flags for each environment's."""
        jobs = []
        for ladder, budget in zip(self.ladders, budgets, strict=True):
            method = self.method(f"trial{number}", trial.values, *budget)
            jobs += plan([method], [ladder.env], seeds, self.root / folder, self.episodes)
        return jobs

    def _climb(self, trials: list[Trial], running: list[int], seeds: Sequence[int]) -> None:
        """Trains and scores the running trials up to their next rung, and prunes the worse ones."""
        rung = len(trials[running[0]].scores)
        steps = " or ".join(dict.fromkeys(f"{x.steps[rung]:,}" for x in self.ladders))
        say(f"Trials {', '.join(map(str, running))}: on to step {steps}.")
        jobs, budgets = dict[int, list[Job]](), [x.flags_at(rung) for x in self.ladders]
        for number in running:
            try:
                jobs[number] = self._plan(number, trials[number], seeds, "trials", budgets)
            except InputError as error:  # such as minibatches that do not divide a rollout
                trials[number].state, trials[number].failure = "failed", str(error)
        self.finish(every := [job for own in jobs.values() for job in own])
        self.check(every)
        for number, own in jobs.items():
            if failure := _failure(own):
                trials[number].state, trials[number].failure = "failed", failure
            else:
                trials[number].scores.append([*map(statistics.fmean, _scores(own).values())])
        is_last = rung == self.rungs - 1
        losers = choices.below_the_median(trials, rung, self.bounds)
        for number in running:
            trial = trials[number]
            if trial.state == "running" and (is_last or number in losers):
                trial.state = "complete" if is_last else "pruned"
            for job in jobs[number] if trial.state == "pruned" else []:
                write_job_status(job.run_dir, JobStatus(pruned=True))
            values = " ".join(f"{flag}={value}" for flag, value in trial.values.items())
            result = trial.failure or ", ".join(map(as_score, trial.scores[-1]))
            say(f"Trial {number}, {values}: {result} ({trial.state})")


def _failure(jobs: Sequence[Job]) -> str:
    failed = (job.run_dir for job in jobs if job.remaining())
    return next((f"{read_job_status(x).failure} See {log_of(x)}" for x in failed), "")


def _scores(jobs: Sequence[Job]) -> dict[str, list[float]]:
    """Each seed's score, by environment."""
    scores: dict[str, list[float]] = {}
    for job in jobs:
        evaluation = evaluation_at(job.run_dir, latest_record(job.run_dir).step)
        assert evaluation
        scores.setdefault(job.env, []).append(evaluation.mean_return)
    return scores

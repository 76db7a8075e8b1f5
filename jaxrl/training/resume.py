"""Brings the environments back to where a checkpoint left them, or else starts fresh episodes.

A simulator cannot be saved, but the same seeds and the same actions lead to the same state.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from jaxrl.core import PyTree
from jaxrl.runs import action_log
from jaxrl.runs.action_log import Mark
from jaxrl.runs.trees import Bookmark
from jaxrl.training.crew import Crew
from jaxrl.training.display import Display
from jaxrl.training.job import Job
from jaxrl.training.run import Run
from jaxrl.training.signals import StopRequest

ESTIMATE_SECONDS = 3  # of replay, after which the time that is left is judged

_OBSTACLES = (
    "",
    "the checkpoint holds no replay of its episodes, as when its actions pass "
    f"{action_log.MAX_BYTES / 1e9:g} GB",
    "the run had another number of hosts",
    "the log in actions/ is missing or damaged",
    "replaying its actions would take longer than --exact-resume-seconds",
    "the environment did not repeat itself when its actions were replayed",
)
_NONE, _NOT_KEPT, _OTHER_HOSTS, _DAMAGED, _TOO_SLOW, _DIVERGED = range(len(_OBSTACLES))


class Footing(NamedTuple):
    crew: Crew
    marks: list[Mark]  # from which each run's action log goes on
    bookmarks: list[Bookmark]  # one for each run, or none if the episodes are fresh


def take_up(
    job: Job, runs: Sequence[Run], policy: PyTree, stop: StopRequest, stack: ExitStack
) -> Footing | None:
    """The runs stand at one step, and share the outcome. None if a signal came first."""
    step, seeds = runs[0].record.step, [run.config.seed for run in runs]
    marks = [run.record.actions for run in runs if run.record.actions]
    [obstacle] = job.hosts.highest(max(obstacle_for(job, run) for run in runs))
    if not obstacle:
        bookmarks = [run.checkpoints.load_bookmark(step) for run in runs]
        with ExitStack() as attempt:
            crew = Crew(job, seeds, policy, marks[0].origin, attempt)
            obstacle = _retrace(job, runs, marks, crew, policy, stop)
            if not (obstacle or stop.signal or crew.go_to(bookmarks, policy)):
                obstacle = _DIVERGED
            obstacle, signal = job.hosts.highest(obstacle, stop.signal)
            if signal:
                stop.signal = stop.signal or signal
                return None
            if not obstacle:
                stack.push(attempt.pop_all())
                for run in runs:
                    run.note(
                        "resumed exactly",
                        f"Resuming from step {step:,} exactly: the replay of "
                        f"{step - marks[0].origin:,} steps is verified.{run.rounding_warning}",
                    )
                return Footing(crew, marks, bookmarks)
    for run in runs:
        if step == 0:
            run.note("started")
            continue
        run.note(
            "resumed afresh",
            f"Resuming from step {step:,}, with fresh episodes on new seeds: "
            f"{_OBSTACLES[obstacle]}.",
        )
    return Footing(Crew(job, seeds, policy, step, stack), [Mark(step)] * len(runs), [])


def obstacle_for(job: Job, run: Run) -> int:
    """What is known to rule out a replay before it begins, or 0."""
    if run.record.hosts != job.hosts.count:
        return _OTHER_HOSTS
    if not (run.record.actions and run.checkpoints.has_bookmark(run.record.step)):
        return _NOT_KEPT
    if not run.actions_are_intact:
        return _DAMAGED
    return _NONE if job.config.exact_resume_seconds else _TOO_SLOW


def _retrace(
    job: Job,
    runs: Sequence[Run],
    marks: Sequence[Mark],
    crew: Crew,
    policy: PyTree,
    stop: StopRequest,
) -> int:
    num_envs, limit = job.config.num_envs, job.config.exact_resume_seconds
    action = crew.examples(policy)[0][1].action
    rollout = np.dtype((action.dtype, (job.plan.rollout_length, num_envs, *action.shape[1:])))
    logs = [
        action_log.read_rollouts(run.folder, mark, rollout)
        for run, mark in zip(runs, marks, strict=True)
    ]
    total = marks[0].size // rollout.itemsize
    with closing(
        Display("steps replayed", 0, total * job.rollout_steps, job.hosts.is_chief)
    ) as display:
        for done, parts in enumerate(zip(*logs, strict=True)):
            crew.retrace(
                np.concatenate([x[:, job.hosts.share(num_envs)] for x in parts], 1), policy
            )
            if done == 0:  # which compiled
                began = time.monotonic()
                continue
            seconds = time.monotonic() - began
            display.update((done + 1) * job.rollout_steps, None, done * job.rollout_steps / seconds)
            if stop.signal:
                break
            if seconds > min(ESTIMATE_SECONDS, limit) and seconds * (total - done) / done > limit:
                return _TOO_SLOW
    return _NONE

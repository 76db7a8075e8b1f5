"""What an agent learns from: each rollout once, windows drawn from replay, or recordings."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jaxrl.core import PyTree, State, Trajectory
from jaxrl.envs.seeds import Stream, derive_key, derive_seed
from jaxrl.runs.replay_files import ReplayState
from jaxrl.runs.trees import Bookmark, by_path
from jaxrl.training.actor import Report
from jaxrl.training.job import Job
from jaxrl.training.recorded import Recorded
from jaxrl.training.replayed import Buffer, Replayed, make_ring
from jaxrl.training.run import Run
from jaxrl.training.seed_axis import SeedAxis
from jaxrl.training.updater import NotFiniteError, SeedMetrics, Updater, require_finite


class Source(Protocol):
    @property
    def totals(self) -> dict[str, float]:
        """Counts for the logs."""

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[SeedMetrics]]:
        """Take in a rollout, and make the updates that it earns. Consumes `state`."""

    def replay_state(self, seed_index: int) -> ReplayState | None:
        """What every resume needs."""

    def bookmark(self, seed_index: int) -> dict[str, PyTree]:
        """What an exact resume needs too."""

    def go_to(self, bookmarks: Sequence[Bookmark]) -> None: ...


class Fresh:
    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self.totals: dict[str, float] = {}

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[SeedMetrics]]:
        state, pending = self._updater.once(state, rollout, progress)
        try:
            metrics = self._updater.wait(pending)
            if not np.isfinite(report.score).all():
                raise NotFiniteError("a score")
        except NotFiniteError:
            require_finite(
                rollout, report, self._updater.axis
            )  # the earliest cause, if it is there
            raise
        return state, [metrics]

    def replay_state(self, seed_index: int) -> None:
        return None

    def bookmark(self, seed_index: int) -> dict[str, PyTree]:
        return self._updater.bookmark(seed_index)

    def go_to(self, bookmarks: Sequence[Bookmark]) -> None:
        self._updater.go_to(bookmarks)


def make_source(job: Job, runs: Sequence[Run]) -> Source:
    """With the replay of the runs' latest checkpoints, and new random streams."""
    plan, hosts, step, axis = job.plan, job.hosts, runs[0].record.step, SeedAxis(len(runs))
    keys = [derive_key(run.config.seed, Stream.LEARNING, step) for run in runs]
    updater = Updater(job.agent, axis.stack(keys), job.layout, axis)
    indices = (step, hosts.rank) if hosts.rank else (step,)
    seeds = [derive_seed(run.config.seed, Stream.REPLAY, *indices) for run in runs]
    if job.recordings and plan.cloning:
        return Recorded(updater, job.recordings, plan.cloning, seeds[0])
    if plan.replay is None:
        return Fresh(updater)
    rings = [
        make_ring(job.config, job.agent, job.template.policy, job.spec, hosts.count) for _ in runs
    ]
    buffers = [Buffer(ring, plan.replay, x) for ring, x in zip(rings, seeds, strict=True) if ring]
    source = Replayed(updater, buffers, plan.replay, plan.rollout_length)
    for index, run in enumerate(runs if step else []):
        source.restore(
            index, run.checkpoints.load_replay(step, by_path(buffers[index].ring.columns))
        )
    return source

"""A source that keeps rollouts in a ring, and feeds an agent windows drawn from it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxrl.core import Agent, PyTree, ReplayConfig, Spec, State, Trajectory
from jaxrl.envs.make import stack_depths
from jaxrl.errors import require
from jaxrl.replay.ring import Ring
from jaxrl.replay.sampling import Draw, Priorities, draw_uniformly, generator_at, generator_state
from jaxrl.runs.replay_files import ReplayState
from jaxrl.runs.trees import Bookmark, by_path
from jaxrl.training.actor import Report, example_rollout
from jaxrl.training.config import Config
from jaxrl.training.memory import require_replay_fits
from jaxrl.training.updater import SeedMetrics, Updater, require_finite

DISPATCH_BYTES = 16_000_000  # of a seed's batches in one call, unless a single batch is larger


class Buffer:
    """The ring of one seed on one host, and how it is drawn from."""

    def __init__(self, ring: Ring, config: ReplayConfig, seed: int) -> None:
        self.ring, self.rng = ring, np.random.default_rng(seed)
        self.priorities = Priorities(ring, config) if config.prioritised else None
        self.ahead: tuple[Draw, Trajectory] | None = None

    def add(self, rollout: Trajectory, reset: np.ndarray) -> None:
        before = self.ring.starts
        self.ring.add(rollout, reset)
        if self.priorities:
            self.priorities.follow(before)

    def draw_ahead(self, shape: tuple[int, int], progress: float) -> None:
        if self.priorities:
            draw = self.priorities.draw(shape, self.rng, progress)
        else:
            draw = draw_uniformly(self.ring, shape, self.rng)
        self.ahead = draw, self.ring.gather(*draw)


class Replayed:
    """While the device learns from one draw, the host gathers the next."""

    def __init__(
        self, updater: Updater, buffers: Sequence[Buffer], config: ReplayConfig, rollout_length: int
    ) -> None:
        self._updater, self._buffers, self._config = updater, buffers, config
        self._axis, self._hosts = updater.axis, updater.layout.hosts
        self._ring = ring = buffers[0].ring  # all rings have the same rows
        self._steps = self._updates = 0
        self._steps_per_update = Fraction(str(config.steps_per_update))  # 0.1 exactly
        self._sent: tuple[list[Draw], Trajectory] | None = None
        self._num_envs = ring.num_envs * self._hosts.count
        per_rollout = rollout_length * self._num_envs / self._steps_per_update
        most = max(DISPATCH_BYTES // (config.batch_size * ring.window_bytes), 1)
        batches = math.ceil(per_rollout / math.ceil(per_rollout / most))
        self._shape = batches, config.batch_size // self._hosts.count

    @property
    def totals(self) -> dict[str, float]:
        return {"updates": self._updates, "replay_size": len(self._ring.starts) * self._num_envs}

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[SeedMetrics]]:
        axis, rollout = self._axis, jax.device_get(rollout._replace(carry=None))
        require_finite(rollout, report, axis)
        arrived = axis.split_rollout(rollout), axis.split(report.reset, 1)
        for index, buffer in enumerate(self._buffers):
            buffer.add(*axis.pick(arrived, index))
        self._steps += len(report.reset) * self._num_envs

        due, metrics = (self._steps - self._config.warm_up_steps) // self._steps_per_update, []
        while self._updates < due and self._ring.starts:
            count = min(due - self._updates, self._shape[0])
            draws, batches = self._sent or self._draw(progress)
            state, pending = self._updater.many(state, batches, count, progress)
            self._sent = self._draw(progress)
            metrics.append(self._updater.wait(pending))
            if self._config.prioritised and pending.priority is not None:
                self._reprioritise(draws, jax.device_get(pending.priority), count)
            self._updates += count
        return state, metrics

    def replay_state(self, seed_index: int) -> ReplayState:
        ring, priorities = self._buffers[seed_index].ring, self._buffers[seed_index].priorities
        other = {"steps": np.array(self._steps), "updates": np.array(self._updates)}
        if priorities:
            other |= {
                "priorities": priorities.tree.weights.reshape(ring.length, -1)[: ring.newest + 1],
                "highest_priority": np.array(priorities.highest),
            }
        return ReplayState(by_path(ring.columns), ring.newest, other)

    def restore(self, seed_index: int, state: ReplayState) -> None:
        """`state` holds the ring's own columns, filled."""
        buffer, other = self._buffers[seed_index], state.other
        buffer.ring.newest = state.newest
        self._steps, self._updates = int(other["steps"]), int(other["updates"])
        if priorities := buffer.priorities:
            priorities.tree.set(np.arange(other["priorities"].size), other["priorities"].ravel())
            priorities.highest = float(other["highest_priority"])

    def bookmark(self, seed_index: int) -> dict[str, PyTree]:
        buffer = self._buffers[seed_index]
        own = {"generator": generator_state(buffer.rng), "drawn": buffer.ahead}
        return self._updater.bookmark(seed_index) | own

    def go_to(self, bookmarks: Sequence[Bookmark]) -> None:
        self._updater.go_to(bookmarks)
        any_draw = Draw(*np.zeros((3, 1, 1), int))
        for buffer, bookmark in zip(self._buffers, bookmarks, strict=True):
            buffer.ring.continues, buffer.rng = True, generator_at(bookmark["generator"])
            if bookmark.has("drawn"):
                buffer.ahead = bookmark.read("drawn", (any_draw, buffer.ring.gather(*any_draw)))
        self._sent = self._send() if self._buffers[0].ahead else None

    def _draw(self, progress: float) -> tuple[list[Draw], Trajectory]:
        for buffer in self._buffers:
            buffer.draw_ahead(self._shape, progress)
        return self._send()

    def _send(self) -> tuple[list[Draw], Trajectory]:
        draws, batches = zip(*(x.ahead for x in self._buffers if x.ahead), strict=True)
        return list(draws), self._updater.send(self._axis.stack(batches))

    def _reprioritise(self, draws: list[Draw], errors: np.ndarray, count: int) -> None:
        own = self._hosts.share(self._config.batch_size)
        for index, (buffer, draw) in enumerate(zip(self._buffers, draws, strict=True)):
            if buffer.priorities:
                found = self._axis.pick(errors, index)[:count, own]
                buffer.priorities.update(draw.rows[:count], draw.envs[:count], found)


def make_ring(
    config: Config[Any], agent: Agent, policy: PyTree, spec: Spec, hosts: int = 1, seeds: int = 1
) -> Ring | None:
    """One host's empty ring, if the agent wants one and there is room for those of all seeds."""
    plan = agent.plan
    if plan.replay is None:
        return None
    least = max(plan.rollout_length, 4) * spec.num_envs
    require(
        plan.replay.capacity >= least,
        f"Replay for {spec.num_envs} environments x {plan.rollout_length} steps needs an "
        f"--agent.replay.capacity of at least {least}, not {plan.replay.capacity}.",
    )
    example = example_rollout(agent, policy, replace(spec, num_envs=spec.num_envs // hosts))
    capacity = -(-plan.replay.capacity // hosts)
    ring = Ring(example, stack_depths(config, spec), capacity, plan.window)
    require_replay_fits(ring, plan.replay, seeds)
    ring.allocate()
    return ring

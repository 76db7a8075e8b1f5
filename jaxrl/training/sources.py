"""What an agent learns from: each rollout once, windows drawn from replay, or recordings."""

import math
from fractions import Fraction
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl.core import Agent, PyTree, ReplayConfig, Spec, State, Trajectory
from jaxrl.envs.make import stack_depths
from jaxrl.envs.seeds import Stream, derive_key, derive_seed
from jaxrl.errors import require
from jaxrl.replay.ring import Ring
from jaxrl.replay.sampling import Draw, Priorities, draw_uniformly
from jaxrl.runs.checkpoints import Checkpoints, by_path
from jaxrl.runs.replay_files import ReplayState
from jaxrl.training.actor import Report, example_rollout
from jaxrl.training.config import Config
from jaxrl.training.memory import require_replay_fits
from jaxrl.training.recorded import Recorded, Recordings
from jaxrl.training.updater import NotFiniteError, Updater, require_finite

DISPATCH_BYTES = 16_000_000  # of batches in one call, unless a single batch is larger


class Source(Protocol):
    @property
    def totals(self) -> dict[str, float]:
        """Counts for the logs."""

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[dict[str, float]]]:
        """Take in a rollout, and make the updates that it earns. Consumes `state`."""

    def replay_state(self) -> ReplayState | None: ...


class Fresh:
    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self.totals: dict[str, float] = {}

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[dict[str, float]]]:
        state, pending = self._updater.once(state, rollout, progress)
        try:
            metrics = self._updater.wait(pending)
        except NotFiniteError:
            require_finite(rollout, report)  # the earlier cause, if there is one
            raise
        if not np.isfinite(report.score).all():
            require_finite(rollout, report)
        return state, [metrics]

    def replay_state(self) -> None:
        return None


class Replayed:
    """While the device learns from one draw, the host gathers the next."""

    def __init__(
        self, updater: Updater, ring: Ring, config: ReplayConfig, rollout_length: int, seed: int
    ) -> None:
        self._updater, self._ring, self._config = updater, ring, config
        self._priorities = Priorities(ring, config) if config.prioritised else None
        self._rng = np.random.default_rng(seed)
        self._steps = self._updates = 0
        self._steps_per_update = Fraction(str(config.steps_per_update))  # 0.1 exactly
        self._ahead: tuple[Draw, Trajectory] | None = None
        per_rollout = rollout_length * ring.num_envs / self._steps_per_update
        most = max(DISPATCH_BYTES // (config.batch_size * ring.window_bytes), 1)
        self._shape = math.ceil(per_rollout / math.ceil(per_rollout / most)), config.batch_size

    @property
    def totals(self) -> dict[str, float]:
        return {
            "updates": self._updates,
            "replay_size": len(self._ring.starts) * self._ring.num_envs,
        }

    def learn(
        self, state: State, rollout: Trajectory, report: Report, progress: float
    ) -> tuple[State, list[dict[str, float]]]:
        rollout = jax.device_get(rollout._replace(carry=None))
        require_finite(rollout, report)
        before = self._ring.starts
        self._ring.add(rollout, report.reset)
        if self._priorities:
            self._priorities.follow(before)
        self._steps += report.reset.size

        due, metrics = (self._steps - self._config.warm_up_steps) // self._steps_per_update, []
        while self._updates < due and self._ring.starts:
            count = min(due - self._updates, self._shape[0])
            draw, batches = self._ahead or self._draw(progress)
            state, pending = self._updater.many(state, batches, count, progress)
            self._ahead = self._draw(progress)
            metrics.append(self._updater.wait(pending))
            if self._priorities and pending.priority is not None:
                errors = jax.device_get(pending.priority)
                self._priorities.update(draw.rows[:count], draw.envs[:count], errors[:count])
            self._updates += count
        return state, metrics

    def replay_state(self) -> ReplayState:
        other = {"steps": np.array(self._steps), "updates": np.array(self._updates)}
        if priorities := self._priorities:
            filled = (self._ring.newest + 1) * self._ring.num_envs
            other |= {
                "priorities": priorities.tree.weights[:filled],
                "highest_priority": np.array(priorities.highest),
            }
        return ReplayState(by_path(self._ring.columns), self._ring.newest, other)

    def restore(self, state: ReplayState) -> None:
        """`state` holds the ring's own columns, filled."""
        self._ring.newest, other = state.newest, state.other
        self._steps, self._updates = int(other["steps"]), int(other["updates"])
        if priorities := self._priorities:
            priorities.tree.set(np.arange(len(other["priorities"])), other["priorities"])
            priorities.highest = float(other["highest_priority"])

    def _draw(self, progress: float) -> tuple[Draw, Trajectory]:
        if self._priorities:
            draw = self._priorities.draw(self._shape, self._rng, progress)
        else:
            draw = draw_uniformly(self._ring, self._shape, self._rng)
        return draw, jax.device_put(self._ring.gather(*draw))


def make_ring(config: Config[Any], agent: Agent, policy: PyTree, spec: Spec) -> Ring | None:
    """An empty ring, if the agent wants one and it fits."""
    plan = agent.plan
    if plan.replay is None:
        return None
    least = max(plan.rollout_length, 4) * spec.num_envs
    require(
        plan.replay.capacity >= least,
        f"Replay for {spec.num_envs} environments x {plan.rollout_length} steps needs an "
        f"--agent.replay.capacity of at least {least}, not {plan.replay.capacity}.",
    )
    example = example_rollout(agent, policy, spec)
    ring = Ring(example, stack_depths(config, spec), plan.replay.capacity, plan.window)
    require_replay_fits(ring, plan.replay)
    ring.allocate()
    return ring


def make_source(
    config: Config[Any],
    agent: Agent,
    ring: Ring | None,
    recordings: Recordings | None,
    checkpoints: Checkpoints,
    step: int,
) -> Source:
    """The source as it was at the checkpoint of this step."""
    plan, updater = agent.plan, Updater(agent, derive_key(config.seed, Stream.LEARNING, step))
    seed = derive_seed(config.seed, Stream.REPLAY, step)
    if recordings and plan.cloning:
        return Recorded(updater, recordings, plan.cloning, seed)
    if ring is None or plan.replay is None:
        return Fresh(updater)
    source = Replayed(updater, ring, plan.replay, plan.rollout_length, seed)
    if step:
        source.restore(checkpoints.load_replay(step, by_path(ring.columns)))
    return source

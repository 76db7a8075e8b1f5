"""An iteration is a rollout and the updates after it. There are two ways to run them.

`Stepwise` runs one at a time, and the host stands between its halves. `Fused` runs many in one
compiled call, which needs all batches on the device, and a JAX environment or a served one.
"""

import time
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxrl.core import PyTree
from jaxrl.ops.loops import scan_first
from jaxrl.ops.sharding import spread
from jaxrl.parallel.seed_axis import ONE_SEED, SeedAxis
from jaxrl.training.actors import ActorGroup
from jaxrl.training.checks import Summary, read_summary, require_finite_scores
from jaxrl.training.group import Group
from jaxrl.training.metrics import Result, crossed
from jaxrl.training.rollout import Acting, ActorState, RolloutInfo, rollout
from jaxrl.training.served import ServedPool
from jaxrl.training.setup import Setup
from jaxrl.training.sources import DeviceSource, Source
from jaxrl.training.update import Learning, Schedule, TrainState, update

CALL_SECONDS = 0.5  # what a fused call aims at, so that a signal is answered soon
CALL_STEPS = 2**19  # bounds the size of its `RolloutInfo`
CALL_ITERATIONS = 1024  # and this its schedules and summaries

Results: TypeAlias = list[list[Result]]  # for each seed, in order


def iterate(
    acting: Acting, learning: Learning, state: TrainState, inputs: tuple[Any, Schedule]
) -> tuple[TrainState, tuple[RolloutInfo, Summary]]:
    """One whole iteration of one seed, as a pure function."""
    (warming_up, schedule), actor = inputs, state.actor
    assert actor
    actor = actor._replace(env=spread(actor.env))  # each device steps its share
    actor, trajectory, info = rollout(acting, state.agent.policy, actor, warming_up)
    state, summary = update(learning, state._replace(actor=actor), trajectory, info.reset, schedule)
    return state, (info, summary)


def make_iterations(
    group: Group, actors: ActorGroup, source: Source, has_callbacks: bool
) -> "Stepwise | Fused":
    """What runs the iterations: `Fused` wherever nothing needs the host during an iteration."""
    setup, config = group.setup, group.config
    alone = setup.hosts.count == 1 and not actors.threads and not config.debug
    # A served pool is one for all seeds and devices, and only Python can restart it.
    is_whole = setup.seeds == 1 and not setup.mesh.mesh and not setup.plan.restarts
    can_fuse = setup.has_pure_env or (actors.actors[0].is_served and is_whole)
    if not (can_fuse and alone and isinstance(source, DeviceSource)):
        return Stepwise(setup, actors, source, group.axis, group.horizon)
    # Callbacks are promised a call after every rollout, and any rollout may reach an episode count.
    per_call = config.iterations_per_call or (1 if has_callbacks else None)
    counts_episodes = config.total_episodes or config.video_every_episodes
    return Fused(group, actors, source, 1 if counts_episodes else per_call)


class Stepwise(NamedTuple):
    """Collects a rollout, and then hands it to the source."""

    setup: Setup
    actors: ActorGroup
    source: Source
    axis: SeedAxis
    horizon: int  # of the schedules

    def describe(self) -> str:
        """How rollouts are played, for the run's first lines."""
        return self.actors.describe()

    def run(self, state: TrainState, step: int, most: int) -> tuple[TrainState, Results]:
        """Runs the iteration that starts at `step`, and consumes `state`."""
        began, hosts = time.monotonic(), self.setup.hosts
        with jax.profiler.TraceAnnotation("collect"):
            trajectory, info = self.actors.collect(state.agent.policy)
        waited = time.monotonic() - began
        with jax.profiler.TraceAnnotation("learn"):
            state, metrics = self.source.learn(
                state, trajectory, info, min(step / self.horizon, 1.0)
            )
        if hosts.count > 1:
            info = jax.tree.map(lambda *x: np.concatenate(x, 1), *hosts.gather(info))
        infos, totals, results = self.axis.split(info, 1), self.source.totals, []
        for seed in range(self.axis.size):
            own = self.axis.pick(infos, seed)
            require_finite_scores(own.score[None], seed)
            updates = [call[seed] for call in metrics]
            results.append([Result(own, updates, totals, waited, time.monotonic())])
        return state, results


class Fused:
    """Runs `iterate` many times in a call. How many is data, and does not change the result."""

    def __init__(
        self, group: Group, actors: ActorGroup, source: DeviceSource, per_call: int | None
    ) -> None:
        """Without `per_call`, the number of iterations in a call follows the clock."""
        setup, axis, [self._actor] = group.setup, group.axis, actors.actors
        self._setup, self._source, self._axis, self._horizon = setup, source, axis, group.horizon
        self._actors = actors
        fitting = max(CALL_STEPS // (setup.rollout_steps * axis.size), 1)
        self._longest = min(fitting, CALL_ITERATIONS, per_call or fitting)
        self._follows_clock = per_call is None
        # The next call's iterations, while replay only fills (True) and once it is learned from.
        self._counts = dict.fromkeys((True, False), self._longest if per_call else 1)
        one = partial(iterate, self._actor.acting._replace(axis=ONE_SEED), source.learning)

        def for_one_seed(state: TrainState, inputs: PyTree, count: Any) -> PyTree:
            return scan_first(count, one, state, inputs)

        each = setup.mesh.for_each_seed(for_one_seed, axis, (0, None, None))

        def iterations(state: TrainState, inputs: PyTree, count: Any) -> PyTree:
            state, outputs = each(_with_actor(state, axis.split), inputs, count)
            return _with_actor(state, axis.merge), outputs

        if self._actor.is_served:
            self._iterations = self._actor.prepared(jax.jit(iterations, donate_argnums=0))
        else:
            self._iterations = setup.mesh.compile(iterations, out=source.out_shardings)

    def describe(self) -> str:
        """How rollouts are played, for the run's first lines."""
        return self._actors.describe(
            f"up to {self._longest:,} whole iterations in one compiled call"
        )

    def run(self, state: TrainState, step: int, most: int) -> tuple[TrainState, Results]:
        """Runs up to `most` iterations from `step` on, and consumes `state`."""
        setup, began, size = self._setup, time.monotonic(), self._setup.rollout_steps
        filling = setup.is_warm_up(step + size)
        steps = range(step, step + min(self._counts[filling], most) * size, size)
        steps = steps[: sum(setup.is_warm_up(x + size) == filling for x in steps)]
        count, inputs, totals = len(steps), [], []
        for x in steps:
            schedule = self._source.schedule(min(x / self._horizon, 1.0))
            inputs.append((np.bool_(self._actors.acts_at_random(x)), schedule))
            totals.append(self._source.totals)
        padded = jax.tree.map(lambda *x: np.resize(np.array(x), self._longest), *inputs)
        state = state._replace(actor=state.actor or setup.mesh.replicate(self._actor.state))
        with jax.profiler.TraceAnnotation("iterations"):
            state, outputs = self._iterations(
                state, *setup.mesh.replicate((padded, np.int32(count)))
            )
            outputs = jax.device_get(outputs)
        self._actor.state, waited = state.actor, None  # from where it is saved, like any actor's
        if isinstance(pool := self._actor.pool, ServedPool):
            self._actor.add_to_checksum(outputs[0].score[:count], outputs[0].game_over[:count])
            waited = pool.seconds / count

        seconds = (time.monotonic() - began) / count
        if self._follows_clock:
            self._counts[filling] = min(max(int(CALL_SECONDS / seconds), 1), self._longest)
        learned = [schedule.gradient_steps != 0 for _, schedule in inputs]
        results: Results = [[] for _ in range(self._axis.size)]
        for seed, own in enumerate(results):
            infos, summaries = self._axis.pick(outputs, seed)
            rows, names = summaries.values[:count].tolist(), summaries.metric_names
            for part in self._parts(steps):
                metrics = [
                    read_summary(rows[i], names, setup.config.num_envs, seed, i) for i in part
                ]
                require_finite_scores(infos.score[part.start : part.stop], seed, part.start)
                info = jax.tree.map(partial(_joined_rollouts, part), infos)
                updates = [x for x, i in zip(metrics, part, strict=True) if learned[i]]
                own.append(
                    Result(
                        info,
                        updates,
                        totals[part[-1]],
                        waited and waited * len(part),
                        began + part.stop * seconds,
                    )
                )
        return state, results

    def _parts(self, steps: range) -> list[range]:
        """The iterations in groups that are logged as one. Each ends at a row of metrics."""
        every = 1 if self._setup.plan.restarts else self._setup.config.log_every
        stops = [i for i, x in enumerate(steps[:-1], 1) if crossed(x, x + steps.step, every)]
        return list(map(range, [0, *stops], [*stops, len(steps)]))


def _joined_rollouts(part: range, rollouts: np.ndarray) -> np.ndarray:
    return rollouts[part.start : part.stop].reshape(-1, *rollouts.shape[2:])


def _with_actor(state: TrainState, reshape: Any) -> TrainState:
    """Moves the actor's environments to or from the seeds' axis, which its key always has."""
    assert state.actor
    env, position, carry = reshape(state.actor[:3])
    return state._replace(actor=ActorState(env, position, carry, state.actor.key))

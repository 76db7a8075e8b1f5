"""Actors that collect beside the learner, each in a thread with a pool of its own.

Rollout k is always played by the policy of update k - lag, and the actors' parts join in their
order. So the data does not depend on timing.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.affinity import SharedCore
from jaxrl.core import PyTree, Trajectory
from jaxrl.envs.envpool_options import caveat
from jaxrl.envs.make import make_pool
from jaxrl.envs.seeds import Stream, derive_key, derive_seed
from jaxrl.envs.transforms import Transform
from jaxrl.runs.trees import Bookmark
from jaxrl.training.actor import Actor, Report
from jaxrl.training.job import Job
from jaxrl.training.seed_axis import SeedAxis
from jaxrl.training.worker import Worker

T = TypeVar("T")

PATIENCE_SECONDS = 10


class Crew:
    def __init__(
        self, job: Job, seeds: Sequence[int], policy: PyTree, step: int, stack: ExitStack
    ) -> None:
        """Fresh episodes for runs that stand at `step`. Threads and pools close with `stack`."""
        self._job, self._config, self._layout = job, job.config, job.layout
        self._seeds, self._axis, self._ordered_steps = seeds, SeedAxis(len(seeds)), step
        self._in_flight: deque[list[Future[tuple[Trajectory, Report]]]] = deque()
        self._threads: list[Worker] = []
        self.actors: list[Actor] = []
        stack.push(self._dismiss)
        for index in range(job.config.actors):
            device = job.layout.actor_device(index)
            hire = partial(self._hire, index, job.layout.local(policy, device))
            if job.config.actors == 1 and job.config.lag == 0 and device == job.layout.home:
                self.actors.append(hire(stack))  # nothing could overlap
                continue
            self._threads.append(thread := Worker(f"actor-{index}", device))
            self.actors.append(thread.submit(partial(hire, thread.belongings)).result())
        first = self.actors[0]
        takes_turns = first.compiled and job.layout.home.platform == "cpu"
        self._core = SharedCore(first.pool.stepping_thread if takes_turns else None)

    def describe(self) -> list[str]:
        actor, config = self.actors[0], self._config
        way = "one compiled call" if actor.compiled else "stepped from Python"
        threads = f"; actors {config.actors}, lag {config.lag}" if self._threads else ""
        warning = (
            "Warning: an action has no bounds, so it is not scaled, and most agents reach only "
            "-1 to 1. Set bounds with --transform.action-low and --transform.action-high."
        )
        unsaved = [
            f"Warning: no checkpoint holds the statistics of {wrapper}, so a resume and an "
            "evaluation start without them. Use --agent.normalise.observations or "
            "--agent.normalise.rewards instead."
            for wrapper in getattr(actor.pool, "unsaved_statistics", [])
        ]
        unbounded = [] if actor.pool.actions.bounded else [warning]
        quirk = [f"Warning: {text}"] if (text := caveat(config)) else []
        return [f"Rollout: {way}{threads}", *unbounded, *unsaved, *quirk]

    def collect(self, policy: PyTree) -> tuple[Trajectory, Report]:
        """The next rollout of this host's environments. The caller may then consume `policy`."""
        if not self._threads:
            with self._core.held():
                return self.actors[0].collect(self._layout.local(policy), self._next_is_warm_up())
        policies = self._handed_out(
            _copy(self._layout.local(policy)) if self._config.lag else policy
        )
        while len(self._in_flight) <= self._config.lag:
            warming_up = self._next_is_warm_up()
            collect = partial(Actor.collect, warming_up=warming_up)
            self._in_flight.append(self._submit(collect, policies))
        rollouts, reports = zip(*_results(self._in_flight.popleft()), strict=True)
        rollouts = self._layout.local(rollouts)
        if len(rollouts) == 1:
            return rollouts[0], reports[0]
        return _join(rollouts), jax.tree.map(lambda *x: np.concatenate(x, axis=1), *reports)

    def retrace(self, actions: np.ndarray, policy: PyTree) -> None:
        """Play the actions of an earlier rollout again."""
        self._next_is_warm_up()
        shares = np.split(actions, len(self.actors), axis=1)
        _results(self._submit(Actor.retrace, shares, self._handed_out(policy)))

    def examples(self, policy: PyTree) -> list[tuple[Trajectory, Report]]:
        return _results(self._submit(Actor.example, self._handed_out(policy)))

    def bookmarks(self, hurry: bool) -> list[dict[str, PyTree]]:
        """For each seed. There are none if, in a hurry, the rollouts in flight take too long."""
        flying = [future for futures in self._in_flight for future in futures]
        if wait(flying, PATIENCE_SECONDS if hurry else None, FIRST_EXCEPTION).not_done or any(
            future.exception() for future in flying
        ):
            return []
        places = [actor.place() for actor in self.actors]
        in_flight = [_results(futures) for futures in self._in_flight]
        return [
            {"actors": self._axis.pick(places, index), "in_flight": in_flight}
            for index in range(self._axis.size)
        ]

    def go_to(self, bookmarks: Sequence[Bookmark], policy: PyTree) -> bool:
        """Once the logged actions are retraced: whether the pools are where they were."""
        template = [actor.place() for actor in self.actors]
        for parts in bookmarks[0].read("in_flight", [self.examples(policy)] * self._config.lag):
            self.retrace(np.concatenate([report.action for _, report in parts], axis=1), policy)
            self._in_flight.append(self._submit(lambda _, x: (jax.device_put(x[0]), x[1]), parts))
        places = self._axis.stack([bookmark.read("actors", template) for bookmark in bookmarks])
        return all(_results(self._submit(Actor.go_to, places)))

    def _hire(self, index: int, policy: PyTree, stack: ExitStack) -> Actor:
        config, hosts, step = self._config, self._job.hosts, self._ordered_steps
        share = config.num_envs // (hosts.count * config.actors)
        number = hosts.rank * config.actors + index
        envs = range(number * share, (number + 1) * share)
        seeds = [
            derive_seed(x, Stream.TRAINING_ENVS, step, env) for x in self._seeds for env in envs
        ]
        pool = make_pool(config, seeds, threads=config.env_threads, pools=config.actors)
        stack.callback(pool.close)
        indices = (step, number) if number else (step,)
        return Actor(
            self._job.agent,
            pool,
            Transform.for_training(config),
            policy,
            self._axis.stack([derive_key(seed, Stream.ACTING, *indices) for seed in self._seeds]),
            first_env=envs.start,
            compile_rollout=config.compile_rollout and not config.debug,
            axis=self._axis,
        )

    def _handed_out(self, policy: PyTree) -> list[PyTree]:
        layout = self._layout
        return [layout.local(policy, layout.actor_device(i)) for i in range(len(self.actors))]

    def _submit(self, work: Callable[..., T], *arguments: Sequence[object]) -> list[Future[T]]:
        """Each actor gets its own entry of each argument, in its thread if it has one."""
        calls = [partial(work, *own) for own in zip(self.actors, *arguments, strict=True)]
        if self._threads:
            return [thread.submit(call) for thread, call in zip(self._threads, calls, strict=True)]
        done: Future[T] = Future()
        done.set_result(calls[0]())
        return [done]

    def _next_is_warm_up(self) -> bool:
        replay, step = self._job.plan.replay, self._ordered_steps
        self._ordered_steps += self._job.rollout_steps
        return replay is not None and step < replay.warm_up_steps

    def _dismiss(self, failure: type[BaseException] | None, *_: object) -> None:
        for actor in self.actors:
            actor.dismissed = True
        for futures in self._in_flight:
            for future in futures:
                future.cancel()
        closed = [thread.close() for thread in self._threads]
        # After a failure, a simulator that is stuck must not hide it.
        wait(closed, timeout=PATIENCE_SECONDS if failure else None)
        for ending in [] if failure else closed:
            ending.result()


def _results(futures: Sequence[Future[T]]) -> list[T]:
    """An actor's error does not wait for the others."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


@jax.jit
def _copy(policy: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, policy)


@jax.jit
def _join(rollouts: tuple[Trajectory, ...]) -> Trajectory:
    def along(axis: int, trees: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    return Trajectory(*along(1, [x[:3] for x in rollouts]), *along(0, [x[3:] for x in rollouts]))

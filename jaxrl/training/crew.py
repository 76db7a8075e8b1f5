"""Actors that collect beside the learner, each in a thread with a pool of its own.

Rollout k is always played by the policy of update k - lag, and the actors' parts join in their
order. So the data does not depend on timing.
"""

from collections import deque
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Plan, Player, PyTree, Spec, Trajectory
from jaxrl.envs.make import make_pool
from jaxrl.envs.seeds import Stream, derive_key, derive_seed
from jaxrl.envs.transforms import Transform
from jaxrl.errors import require
from jaxrl.training.actor import Actor, Report
from jaxrl.training.config import Config
from jaxrl.training.worker import Worker

PATIENCE_SECONDS = 10


def require_crew_suits(config: Config[Any], plan: Plan, spec: Spec) -> None:
    require(
        plan.tolerates_lag or config.lag == 0,
        "This agent learns only from its latest policy's rollouts. Use --lag 0.",
    )
    require(
        not plan.restarts or config.actors == 1,
        "This agent's population plays in one rollout. Use --actors 1, and --env-threads.",
    )
    require(
        not (
            plan.restarts and config.total_episodes and plan.rollout_length < (spec.time_limit or 0)
        ),
        "Generations shorter than the time limit may finish no episode. Use --total-steps.",
    )


class Crew:
    def __init__(
        self, config: Config[Any], agent: Player, policy: PyTree, step: int, stack: ExitStack
    ) -> None:
        """Fresh episodes for a run that stands at `step`. Threads and pools close with `stack`."""
        self._config, self._agent, self._ordered_steps = config, agent, step
        self._in_flight: deque[list[Future[tuple[Trajectory, Report]]]] = deque()
        self._threads: list[Worker] = []
        self.actors: list[Actor] = []
        stack.push(self._dismiss)
        for index in range(config.actors):
            hire = partial(self._hire, index, policy)
            if config.actors == 1 and config.lag == 0:  # nothing could overlap
                self.actors.append(hire(stack))
                continue
            self._threads.append(thread := Worker(f"actor-{index}"))
            self.actors.append(thread.submit(partial(hire, thread.belongings)).result())

    def collect(self, policy: PyTree) -> tuple[Trajectory, Report]:
        """The next rollout of all environments. The caller may then consume `policy`."""
        if not self._threads:
            return self.actors[0].collect(policy, self._next_is_warm_up())
        if self._config.lag:
            policy = _copy(policy)
        while len(self._in_flight) <= self._config.lag:
            warming_up = self._next_is_warm_up()
            self._in_flight.append(
                [
                    thread.submit(partial(actor.collect, policy, warming_up))
                    for thread, actor in zip(self._threads, self.actors, strict=True)
                ]
            )
        futures = self._in_flight.popleft()
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        rollouts, reports = zip(*(future.result() for future in futures), strict=True)
        if len(rollouts) == 1:
            return rollouts[0], reports[0]
        return _join(rollouts), jax.tree.map(lambda *x: np.concatenate(x, axis=1), *reports)

    def _hire(self, index: int, policy: PyTree, stack: ExitStack) -> Actor:
        config, step = self._config, self._ordered_steps
        share = config.num_envs // config.actors
        envs = range(index * share, (index + 1) * share)
        seeds = [derive_seed(config.seed, Stream.TRAINING_ENVS, step, env) for env in envs]
        pool = make_pool(config, seeds, threads=config.env_threads, pools=config.actors)
        stack.callback(pool.close)
        return Actor(
            self._agent,
            pool,
            Transform.for_training(config),
            policy,
            derive_key(config.seed, Stream.ACTING, *((step, index) if index else (step,))),
            first_env=envs.start,
            compile_rollout=config.compile_rollout,
        )

    def _next_is_warm_up(self) -> bool:
        plan, step = self._agent.plan, self._ordered_steps
        self._ordered_steps += plan.rollout_length * self._config.num_envs
        return plan.replay is not None and step < plan.replay.warm_up_steps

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


@jax.jit
def _copy(policy: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, policy)


@jax.jit
def _join(rollouts: tuple[Trajectory, ...]) -> Trajectory:
    def along(axis: int, trees: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    return Trajectory(*along(1, [x[:3] for x in rollouts]), *along(0, [x[3:] for x in rollouts]))

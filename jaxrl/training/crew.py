"""Actors that collect beside the learner, each in a thread with a pool of its own.

Rollout k is always played by the policy of update k - lag, and the actors' parts join in their
order. So the data does not depend on timing.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Plan, Player, PyTree, Trajectory
from jaxrl.envs.make import make_pool
from jaxrl.envs.seeds import Stream, derive_key, derive_seed
from jaxrl.envs.transforms import Transform
from jaxrl.errors import require
from jaxrl.training.actor import Actor, Report
from jaxrl.training.config import Config

T = TypeVar("T")


def require_crew_suits(config: Config[Any], plan: Plan) -> None:
    require(
        plan.tolerates_lag or config.lag == 0,
        "This agent learns only from its latest policy's rollouts. Use --lag 0.",
    )
    require(
        not plan.restarts or config.actors == 1,
        "This agent's population plays in one rollout. Use --actors 1, and --env-threads.",
    )


class Crew:
    def __init__(
        self, config: Config[Any], agent: Player, policy: PyTree, step: int, stack: ExitStack
    ) -> None:
        """Fresh episodes for a run that stands at `step`. Threads and pools close with `stack`."""
        self._config, self._agent, self._ordered_steps = config, agent, step
        self._device = jax.config.values["jax_default_device"]
        self._in_flight: deque[list[Future[tuple[Trajectory, Report]]]] = deque()
        self._threads: list[ThreadPoolExecutor] = []
        self.actors: list[Actor] = []
        for index in range(config.actors):
            hire = partial(self._hire, index, policy)
            if config.actors == 1 and config.lag == 0:  # nothing could overlap
                self.actors.append(hire(stack))
                continue
            # A pool lives in one thread from start to end, as a simulator's GL context must.
            self._threads.append(stack.enter_context(ThreadPoolExecutor(1, f"actor-{index}")))
            own = ExitStack()
            stack.callback(self._threads[index].submit, own.close)
            self.actors.append(self._submit(index, partial(hire, own)).result())
        stack.callback(self._cancel)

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
                    self._submit(index, partial(actor.collect, policy, warming_up))
                    for index, actor in enumerate(self.actors)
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
        pool = stack.enter_context(closing(make_pool(config, seeds, threads=config.env_threads)))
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

    def _submit(self, index: int, work: Callable[[], T]) -> Future[T]:
        return self._threads[index].submit(jax.default_device(self._device)(work))

    def _cancel(self) -> None:
        for futures in self._in_flight:
            for future in futures:
                future.cancel()


@jax.jit
def _copy(policy: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, policy)


@jax.jit
def _join(rollouts: tuple[Trajectory, ...]) -> Trajectory:
    def along(axis: int, trees: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    return Trajectory(*along(1, [x[:3] for x in rollouts]), *along(0, [x[3:] for x in rollouts]))

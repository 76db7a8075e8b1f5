"""The agent's updates as one compiled call, with a guard against values that are not finite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Agent, Array, Metrics, PyTree, State, Trajectory
from jaxrl.training.actor import Report


class NotFiniteError(ArithmeticError):
    """The message says what went wrong first."""


class Pending(NamedTuple):
    """Updates that the device may still be working on."""

    summary: Array  # one array, so that one transfer brings everything to the host
    priority: Array | None


class Updater:
    """Its calls return at once, and consume `state`: the buffers become the new state's."""

    def __init__(self, agent: Agent, key: Array) -> None:
        self._key, self._learn = key, jax.jit(agent.learn, inline=True)
        self._metric_names: list[str] = []
        self._once = jax.jit(self._learn_once, donate_argnums=(0, 1))
        self._many = jax.jit(self._learn_many, donate_argnums=(0, 1))
        self._test = jax.jit(lambda *arguments: agent.learn(*arguments)[1])

    def once(self, state: State, batch: Trajectory, progress: float) -> tuple[State, Pending]:
        state, self._key, pending = self._once(state, self._key, batch, np.float32(progress))
        return state, pending

    def many(
        self, state: State, batches: Trajectory, count: int, progress: float
    ) -> tuple[State, Pending]:
        """Learn from the first `count` of [K, ...] batches. Any count is the same program."""
        state, self._key, pending = self._many(
            state, self._key, batches, np.float32(progress), np.int32(count)
        )
        return state, pending

    def test(self, state: State, batch: Trajectory, progress: float) -> dict[str, float]:
        """The metrics of an update that is not made. It leaves `state` alone."""
        metrics = self._test(state, batch, np.float32(progress), self._key)
        return {name: float(value) for name, value in metrics.items()}

    def wait(self, pending: Pending) -> dict[str, float]:
        """The mean metrics."""
        finite, *values = jax.device_get(pending.summary).tolist()
        metrics = dict(zip(self._metric_names, values, strict=True))
        if not finite:
            names = [name for name, value in metrics.items() if not np.isfinite(value)]
            raise NotFiniteError(f"the update ({', '.join(names) or 'parameters'})")
        return metrics

    def _learn_once(self, state: State, key: Array, batch: Trajectory, progress: Array) -> PyTree:
        key, learn_key = jax.random.split(key)
        state, metrics, priority = self._learn(state, batch, progress, learn_key)
        return (
            state,
            key,
            Pending(self._summary(metrics, (state, batch.steps, batch.action)), priority),
        )

    def _learn_many(
        self, state: State, key: Array, batches: Trajectory, progress: Array, count: Array
    ) -> PyTree:
        def learn(index: Array | int, state: State) -> PyTree:
            batch = jax.tree.map(lambda x: x[index], batches)
            return self._learn(state, batch, progress, keys[index + 1])

        def step(index: Array, carry: PyTree) -> PyTree:
            state, *results = learn(index, carry[0])
            return state, jax.tree.map(lambda x, new: x.at[index].set(new), carry[1], results)

        size = len(batches.weight)
        keys = jax.random.split(key, size + 1)
        _, *shapes = jax.eval_shape(lambda state: learn(0, state), state)
        empty = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), shapes)
        state, (metrics, priority) = jax.lax.fori_loop(0, count, step, (state, empty))
        metrics = jax.tree.map(lambda x: jnp.sum(x) / count, metrics)
        return state, keys[0], Pending(self._summary(metrics, (state, priority)), priority)

    def _summary(self, metrics: Metrics, watched: PyTree) -> Array:
        self._metric_names = list(metrics)
        leaves = jax.tree.leaves((metrics, watched))
        floats = [x for x in leaves if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
        finite = jnp.array([jnp.isfinite(x).all() for x in floats]).all()
        return jnp.array([finite, *metrics.values()], jnp.float32)


def require_finite(rollout: Trajectory, report: Report) -> None:
    # Half steps put the causes in the order they happen: observation, action, reward.
    streams: dict[str, tuple[Any, float]] = {
        "observation": (rollout.steps.obs, 0),
        "action": (rollout.action, 0.5),
        "reward": ((rollout.steps.reward[1:], report.score), 0.75),
    }
    causes = [
        (where[0] + order, f"the {name} of environment {where[1]}")
        for name, (tree, order) in streams.items()
        for leaf in jax.tree.leaves(tree)
        if leaf.dtype.kind == "f" and not (finite := np.isfinite(leaf)).all()
        for where in np.argwhere(~finite)[:1]
    ]
    if causes:
        raise NotFiniteError(min(causes)[1])

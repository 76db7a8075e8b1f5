"""The agent's update as one compiled call, with a guard against values that are not finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Agent, Array, PyTree, State, Trajectory
from jaxrl.training.actor import Report


class NotFiniteError(ArithmeticError):
    """The message says what went wrong first."""


class Updater:
    def __init__(self, agent: Agent, key: Array) -> None:
        self._key = key
        self._metric_names: list[str] = []

        def update(state: State, batch: Trajectory, progress: Array, key: Array) -> PyTree:
            key, learn_key = jax.random.split(key)
            state, metrics, _ = agent.learn(state, batch, progress, learn_key)
            self._metric_names = list(metrics)
            finite = _all_finite((state, metrics, batch.steps, batch.action))
            # One array, so that one transfer brings everything to the host.
            return state, key, jnp.array([finite, *metrics.values()], jnp.float32)

        self._update = jax.jit(update, donate_argnums=(0, 3))

    def __call__(
        self, state: State, batch: Trajectory, report: Report, progress: float
    ) -> tuple[State, dict[str, float]]:
        """Consumes `state`: its buffers become the new state's."""
        state, self._key, summary = self._update(state, batch, np.float32(progress), self._key)
        finite, *values = jax.device_get(summary).tolist()
        metrics = dict(zip(self._metric_names, values, strict=True))
        if not (finite and np.isfinite(report.score).all()):
            raise NotFiniteError(_first_cause(batch, report, metrics))
        return state, metrics


def _all_finite(tree: PyTree) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.array([jnp.isfinite(x).all() for x in floats]).all()


def _first_cause(batch: Trajectory, report: Report, metrics: dict[str, float]) -> str:
    # Half steps put the causes in the order they happen: observation, action, reward.
    streams: dict[str, tuple[Any, float]] = {
        "observation": (batch.steps.obs, 0),
        "action": (batch.action, 0.5),
        "reward": ((batch.steps.reward[1:], report.score), 0.75),
    }
    causes = [
        (where[0][0] + order, f"the {name} of environment {where[0][1]}")
        for name, (tree, order) in streams.items()
        for leaf in jax.tree.leaves(tree)
        if len(where := np.argwhere(~np.isfinite(leaf)))
    ]
    if causes:
        return min(causes)[1]
    names = [name for name, value in metrics.items() if not np.isfinite(value)]
    return f"the update ({', '.join(names) or 'parameters'})"

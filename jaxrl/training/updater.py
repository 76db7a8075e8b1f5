"""The agent's updates as one compiled call, with a guard against values that are not finite."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxrl.core import Agent, Array, Metrics, PyTree, State, Trajectory
from jaxrl.ops.sharding import BATCH_AXIS
from jaxrl.runs.trees import Bookmark
from jaxrl.training.actor import Report
from jaxrl.training.layout import Layout
from jaxrl.training.seed_axis import ONE_SEED, SeedAxis

SeedMetrics: TypeAlias = list[dict[str, float]]  # of one call, for each seed


class NotFiniteError(ArithmeticError):
    """The message says what went wrong first."""

    def __init__(self, cause: str, seed_index: int = 0) -> None:
        super().__init__(cause)
        self.seed_index = seed_index


class Pending(NamedTuple):
    """Updates that the device may still be working on."""

    summary: Array  # one array, so that one transfer brings everything to the host
    priority: Array | None


class Updater:
    """Its calls return at once, and consume `state`: the buffers become the new state's."""

    def __init__(
        self, agent: Agent, key: Array, layout: Layout | None = None, axis: SeedAxis = ONE_SEED
    ) -> None:
        self.layout, self.axis = layout or Layout(jax.local_devices()[0]), axis
        # Raw: a typed key would keep the compiled calls off JAX's fast path.
        self._key = self.layout.replicate(jax.random.key_data(key))
        self._learn = jax.jit(agent.learn, inline=True)
        self._metric_names: list[str] = []

        def learn_once(state: State, key: Array, rollout: Trajectory, progress: Array) -> PyTree:
            learn = self._for_each_seed(self._learn_once, (0, 0, 0, None))
            return learn(state, key, axis.split_rollout(rollout), progress)

        def test(state: State, key: Array, batch: Trajectory, progress: Array) -> Metrics:
            return agent.learn(state, batch, progress, jax.random.wrap_key_data(key))[1]

        jit = partial(jax.jit, out_shardings=self.layout.replicated)
        self._once = jit(learn_once, donate_argnums=(0, 1))
        learn_many = self._for_each_seed(self._learn_many, (0, 0, 0, None, None))
        self._many = jit(learn_many, donate_argnums=(0, 1))
        self._test = jit(test)

    def once(self, state: State, rollout: Trajectory, progress: float) -> tuple[State, Pending]:
        batch, fraction = self.layout.shard(rollout), self.layout.replicate(np.float32(progress))
        with self.layout.scope():
            state, self._key, pending = self._once(state, self._key, batch, fraction)
        return state, pending

    def send(self, batches: Trajectory) -> Trajectory:
        """Starts this host's share of [K, ...] batches on its way to the devices."""
        if self.layout.mesh and self.axis.size == 1:
            return self.layout.shard(batches, 1)
        return self.layout.replicate(batches)

    def many(
        self, state: State, batches: Trajectory, count: int, progress: float
    ) -> tuple[State, Pending]:
        """Learn from the first `count` of the batches sent. Any count is the same program."""
        scalars = self.layout.replicate((np.float32(progress), np.int32(count)))
        with self.layout.scope():
            state, self._key, pending = self._many(state, self._key, batches, *scalars)
        return state, pending

    def test(self, state: State, batch: Trajectory, progress: float) -> dict[str, float]:
        """The metrics of an update that is not made. It leaves `state` alone."""
        batch = self.layout.shard(batch)
        with self.layout.scope():
            metrics = self._test(state, self._key, batch, np.float32(progress))
        return {name: float(value) for name, value in jax.device_get(metrics).items()}

    def wait(self, pending: Pending) -> SeedMetrics:
        """The mean metrics."""
        rows, found = jax.device_get(pending.summary).reshape(self.axis.size, -1).tolist(), []
        for index, (finite, *values) in enumerate(rows):
            found.append(metrics := dict(zip(self._metric_names, values, strict=True)))
            if not finite:
                names = [name for name, value in metrics.items() if not np.isfinite(value)]
                raise NotFiniteError(f"the update ({', '.join(names) or 'parameters'})", index)
        return found

    def bookmark(self, seed_index: int) -> dict[str, PyTree]:
        return {"learning_key": self.axis.pick(self.layout.local(self._key), seed_index)}

    def go_to(self, bookmarks: Sequence[Bookmark]) -> None:
        keys = self.axis.stack([bookmark["learning_key"] for bookmark in bookmarks])
        self._key = self.layout.replicate(jnp.array(keys))

    def _for_each_seed(self, learn: Callable[..., PyTree], in_axes: tuple[int | None, ...]) -> Any:
        """On several devices, each takes its share of the seeds, or else all of them."""
        mapped, mesh = self.axis.map(learn, in_axes), self.layout.mesh
        if not mesh or self.axis.size == 1:
            return mapped
        whole = PartitionSpec()
        share = whole if self.axis.size % mesh.size else PartitionSpec(BATCH_AXIS)
        specs = tuple(whole if axis is None else share for axis in in_axes)
        return jax.shard_map(mapped, mesh=mesh, in_specs=specs, out_specs=share, check_vma=False)

    def _learn_once(self, state: State, key: Array, batch: Trajectory, progress: Array) -> PyTree:
        key, learn_key = jax.random.split(jax.random.wrap_key_data(key))
        state, metrics, priority = self._learn(state, batch, progress, learn_key)
        summary = self._summary(metrics, (state, batch.steps, batch.action))
        return state, jax.random.key_data(key), Pending(summary, priority)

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
        keys = jax.random.split(jax.random.wrap_key_data(key), size + 1)
        _, *shapes = jax.eval_shape(lambda state: learn(0, state), state)
        empty = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), shapes)
        state, (metrics, priority) = jax.lax.fori_loop(0, count, step, (state, empty))
        metrics = jax.tree.map(lambda x: jnp.sum(x) / count, metrics)
        summary = self._summary(metrics, (state, priority))
        return state, jax.random.key_data(keys[0]), Pending(summary, priority)

    def _summary(self, metrics: Metrics, watched: PyTree) -> Array:
        self._metric_names = list(metrics)
        leaves = jax.tree.leaves((metrics, watched))
        floats = [x for x in leaves if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
        finite = jnp.array([jnp.isfinite(x).all() for x in floats]).all()
        return jnp.array([finite, *metrics.values()], jnp.float32)


def require_finite(rollout: Trajectory, report: Report, axis: SeedAxis = ONE_SEED) -> None:
    # Half steps put the causes in the order they happen: observation, action, reward.
    streams: dict[str, tuple[Any, float]] = {
        "observation": (rollout.steps.obs, 0),
        "action": (rollout.action, 0.5),
        "reward": ((rollout.steps.reward[1:], report.score), 0.75),
    }
    causes = [
        (where[0] + order, int(where[1]), name)
        for name, (tree, order) in streams.items()
        for leaf in jax.tree.leaves(tree)
        if leaf.dtype.kind == "f" and not (finite := np.isfinite(leaf)).all()
        for where in np.argwhere(~finite)[:1]
    ]
    if causes:
        _, column, name = min(causes)
        seed_index, env = divmod(column, len(rollout.weight) // axis.size)
        raise NotFiniteError(f"the {name} of environment {env}", seed_index)

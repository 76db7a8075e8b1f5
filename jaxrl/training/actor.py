"""The actor plays an agent in a pool: in one compiled call, or step by step from Python."""

from concurrent.futures import CancelledError
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, Player, PyTree, Spec, TimeStep, Trajectory
from jaxrl.envs.pool import Outcome, Pool
from jaxrl.envs.transforms import Position, Transform
from jaxrl.spaces import placeholders, sometimes_random
from jaxrl.training.devices import uncached
from jaxrl.training.seed_axis import ONE_SEED, SeedAxis


class Report(NamedTuple):
    """What the environments did, whatever the agent was shown. Each field is [T, B]."""

    action: Any  # as the environment got it
    score: Any  # the raw reward
    game_over: Any
    reset: Any  # this step only started a new game
    success: Any


_Orders: TypeAlias = tuple[PyTree, Any]  # the policy, and whether to warm up
_WARM_UP = 2**31  # `split` gives the keys that `fold_in` gives for 0, 1, 2...


class _Cursor(NamedTuple):
    position: Position
    carry: PyTree
    key: Array  # raw: a typed key would keep the compiled call off JAX's fast path


class Place(NamedTuple):
    """Where an actor stands. With several seeds, every array leads with their axis."""

    position: Position
    carry: PyTree
    checksum: np.ndarray
    key: Array


class _Row(NamedTuple):
    step: TimeStep
    action: Array
    extras: PyTree
    report: Report


class Actor:
    def __init__(
        self,
        agent: Player,
        pool: Pool,
        transform: Transform,
        policy: PyTree,
        key: Array,
        *,
        first_env: int = 0,
        compile_rollout: bool = True,
        axis: SeedAxis = ONE_SEED,
    ) -> None:
        """With several seeds, `policy` and `key` lead with their axis."""
        self._agent, self.pool, self._transform = agent, pool, transform
        self._axis, self._flags = axis, jax.device_put((np.False_, np.True_))
        self._env_ids = first_env + np.arange(pool.num_envs // axis.size, dtype=np.int32)
        self._checksum = np.zeros(pool.num_envs, np.uint64)  # of all scores and endings so far
        self._weights = np.arange(1, 2 * agent.plan.rollout_length, 2, dtype=np.uint64) ** 3
        self._jitted_retrace, self._has_retraced = jax.jit(self._retrace), False
        self._jitted_advance = jax.jit(transform.advance)
        self.dismissed = False  # set from another thread, it ends a rollout stepped from Python
        self._jitted_start = jax.jit(self._start)
        self._cursor = self._jitted_start(policy, pool.reset(), jax.random.key_data(key))
        traced = pool.traced() if compile_rollout else None
        self.compiled = traced is not None
        if traced is not None:
            self._handle, self._traced_step = jax.device_put(traced[0]), traced[1]
            rollout = jax.jit(self._rollout, donate_argnums=(1, 2))
            with uncached():
                self._compiled_rollout = rollout.lower(
                    (policy, self._flags[0]), self._cursor, self._handle
                ).compile()
        else:
            self._jitted = [jax.jit(f) for f in (self._draw_keys, self._decide, self._observe)]
            self._jitted_assemble = jax.jit(self._assemble)

    def collect(self, policy: PyTree, warming_up: bool = False) -> tuple[Trajectory, Report]:
        """The next `plan.rollout_length` steps. The trajectory stays on the device.

        While an agent with replay is warming up, its actions are replaced by random ones.
        """
        orders = policy, self._flags[warming_up]
        self._restart_if_planned(policy)
        if self.compiled:
            self._cursor, self._handle, trajectory, report = self._compiled_rollout(
                orders, self._cursor, self._handle
            )
        else:
            trajectory, report = self._rollout_from_python(orders)
        report = jax.device_get(report)
        self._add_to_checksum(report.score, report.game_over)
        return trajectory, report

    def retrace(self, actions: np.ndarray, policy: PyTree) -> None:
        """Moves the pool as the rollout did whose report held these actions."""
        self._restart_if_planned(policy)
        position = self._cursor.position
        if self.compiled:
            # Only the first call compiles, and actors must not wait for each other in the rest.
            with nullcontext() if self._has_retraced else uncached():
                (position, self._handle), rows = self._jitted_retrace(
                    position, self._handle, actions
                )
            self._has_retraced = True
        else:
            steps = []
            for legal in actions:
                position = self._jitted_advance(position, outcome := self.pool.step(legal))
                steps.append((np.array(outcome.score), position.game_over))
            rows = map(np.stack, zip(*steps, strict=True))
        self._cursor = self._cursor._replace(position=position)
        self._add_to_checksum(*map(np.asarray, rows))

    def place(self) -> Place:
        position, carry, key = self._cursor
        position, carry, checksum = self._axis.split((position, carry, self._checksum))
        return Place(position, carry, checksum, key)

    def go_to(self, place: Place) -> bool:
        """Takes up the agent's side of `place`, and says whether the pool has been led there."""
        position, carry, checksum = self._axis.merge(place[:3])
        pairs = zip(*map(jax.tree.leaves, (position, self._cursor.position)), strict=True)
        # The transforms may round differently outside the rollout's program.
        arrived = all(np.allclose(saved, found, 1e-5, 1e-6) for saved, found in pairs)
        self._cursor = jax.tree.map(jnp.array, _Cursor(position, carry, place.key))
        return arrived and np.array_equal(checksum, self._checksum)

    def example(self, policy: PyTree) -> tuple[Trajectory, Report]:
        """The structure and types of what `collect` returns."""
        decided = jax.eval_shape(self._decide, (policy, False), *self._cursor)
        legal, carry, (action, extras) = decided
        step = self._cursor.position.step
        return Trajectory(step, action, extras, carry, legal), Report(*[legal] * 5)

    def _restart_if_planned(self, policy: PyTree) -> None:
        if self._agent.plan.restarts:
            outcome = jax.device_put(self.pool.reset())
            self._cursor = self._jitted_start(policy, outcome, self._cursor.key)
            if self.compiled and (traced := self.pool.traced()):
                self._handle = jax.device_put(traced[0])

    def _add_to_checksum(self, score: np.ndarray, game_over: np.ndarray) -> None:
        bits = score.astype(np.float32, copy=False).view(np.uint32) + game_over
        self._checksum = self._checksum * np.uint64(31) + self._weights @ bits

    def _retrace(self, position: Position, handle: PyTree, actions: Array) -> PyTree:
        def step(state: PyTree, legal: Array) -> tuple[PyTree, PyTree]:
            handle, outcome = self._traced_step(state[1], legal)
            position = self._transform.advance(state[0], outcome)
            return (position, handle), (outcome.score, position.game_over)

        return jax.lax.scan(step, (position, handle), actions)

    def _rollout(
        self, orders: _Orders, start: _Cursor, handle: PyTree
    ) -> tuple[_Cursor, PyTree, Trajectory, Report]:
        def step(state: PyTree, key: Array) -> tuple[PyTree, _Row]:
            position, carry, handle = state
            legal, carry, decision = self._decide(orders, position, carry, key)
            handle, outcome = self._traced_step(handle, legal)
            position, row = self._observe(position, legal, decision, outcome)
            return (position, carry, handle), row

        key, keys = self._draw_keys(start.key)
        (position, carry, handle), rows = jax.lax.scan(
            step, (start.position, start.carry, handle), keys
        )
        return _Cursor(position, carry, key), handle, self._assemble(start, rows), rows.report

    def _rollout_from_python(self, orders: _Orders) -> tuple[Trajectory, Report]:
        draw_keys, decide, observe = self._jitted
        start = position, carry, key = self._cursor
        key, keys = draw_keys(key)
        rows = []
        for step_key in np.asarray(keys):
            if self.dismissed:
                raise CancelledError
            legal, carry, decision = decide(orders, position, carry, step_key)
            outcome = self.pool.step(np.asarray(legal))
            position, row = observe(position, legal, decision, outcome)
            rows.append(row)
        stacked = jax.tree.map(lambda *column: np.stack(column), *rows)
        self._cursor = _Cursor(position, carry, key)
        return self._jitted_assemble(start, stacked), stacked.report

    def _start(self, policy: PyTree, outcome: Outcome, key: Array) -> _Cursor:
        def start(policy: PyTree, key: Array) -> tuple[PyTree, Array]:
            key, carry_key = jax.random.split(jax.random.wrap_key_data(key))
            carry = self._agent.init_carry(policy, jnp.asarray(self._env_ids), carry_key)
            return carry, jax.random.key_data(key)

        carry, key = self._axis.map(start)(policy, key)
        return _Cursor(self._transform.start(outcome), self._axis.merge(carry), key)

    def _draw_keys(self, key: Array) -> tuple[Array, Array]:
        def draw(key: Array) -> Array:
            count = self._agent.plan.rollout_length + 1
            return jax.random.key_data(jax.random.split(jax.random.wrap_key_data(key), count))

        keys = jnp.moveaxis(self._axis.map(draw)(key), -2, 0)
        return keys[0], keys[1:]

    def _decide(
        self, orders: _Orders, position: Position, carry: PyTree, key: Array
    ) -> tuple[Array, PyTree, tuple[Array, PyTree]]:
        (policy, warming_up), axis = orders, self._axis

        def act(policy: PyTree, carry: PyTree, step: TimeStep, key: Array) -> PyTree:
            key = jax.random.wrap_key_data(key)
            action, carry, extras = self._agent.act(policy, carry, step, key, explore=True)
            if self._agent.plan.replay:
                space, key = self.pool.actions.space, jax.random.fold_in(key, _WARM_UP)
                action = sometimes_random(action, space, warming_up, key)
            return action, carry, extras

        decided = axis.map(act)(policy, *axis.split((carry, position.step)), key)
        action, carry, extras = axis.merge(decided)
        return self.pool.actions.legalise(action), carry, (action, extras)

    def _observe(
        self, before: Position, legal: Array, decision: tuple[Array, PyTree], outcome: Outcome
    ) -> tuple[Position, _Row]:
        position = self._transform.advance(before, outcome)
        report = Report(legal, outcome.score, position.game_over, before.game_over, outcome.success)
        return position, _Row(position.step, *decision, report)

    def _assemble(self, start: _Cursor, rows: _Row) -> Trajectory:
        steps = jax.tree.map(
            lambda head, tail: jnp.concatenate([head[None], tail]), start.position.step, rows.step
        )
        weight = jnp.ones(self.pool.num_envs)
        return Trajectory(steps, rows.action, rows.extras, start.carry, weight)


def example_rollout(agent: Player, policy: PyTree, spec: Spec) -> Trajectory:
    """The shapes and types of a trajectory, with T = 1 for every field."""

    def act(policy: PyTree, obs: PyTree) -> Trajectory:
        key, zeros = jax.random.key(0), jnp.zeros(spec.num_envs)
        step = TimeStep(obs, zeros, *[zeros.astype(bool)] * 3)
        carry = agent.init_carry(policy, jnp.arange(spec.num_envs), key)
        action, _, extras = agent.act(policy, carry, step, key, explore=True)
        steps, action, extras = jax.tree.map(lambda x: x[None], (step, action, extras))
        return Trajectory(steps, action, extras, None, zeros)

    return jax.eval_shape(act, policy, placeholders(spec.obs, spec.num_envs))

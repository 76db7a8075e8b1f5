"""The actor plays an agent in a pool: in one compiled call, or step by step from Python."""

from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, Player, PyTree, Spec, TimeStep, Trajectory
from jaxrl.envs.pool import Outcome, Pool
from jaxrl.envs.transforms import Position, Transform
from jaxrl.spaces import placeholders, sometimes_random
from jaxrl.training.devices import uncached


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
    ) -> None:
        self._agent, self.pool, self._transform = agent, pool, transform
        self._env_ids = first_env + np.arange(pool.num_envs, dtype=np.int32)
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
                    (policy, np.False_), self._cursor, self._handle
                ).compile()
        else:
            self._jitted = [jax.jit(f) for f in (self._draw_keys, self._decide, self._observe)]
            self._jitted_assemble = jax.jit(self._assemble)

    def collect(self, policy: PyTree, warming_up: bool = False) -> tuple[Trajectory, Report]:
        """The next `plan.rollout_length` steps. The trajectory stays on the device.

        While an agent with replay is warming up, its actions are replaced by random ones.
        """
        orders = policy, np.bool_(warming_up)
        if self._agent.plan.restarts:
            self._cursor = self._jitted_start(policy, self.pool.reset(), self._cursor.key)
            if self.compiled and (traced := self.pool.traced()):
                self._handle = traced[0]
        if self.compiled:
            self._cursor, self._handle, trajectory, report = self._compiled_rollout(
                orders, self._cursor, self._handle
            )
        else:
            trajectory, report = self._rollout_from_python(orders)
        return trajectory, jax.device_get(report)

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
        key, carry_key = jax.random.split(jax.random.wrap_key_data(key))
        carry = self._agent.init_carry(policy, jnp.asarray(self._env_ids), carry_key)
        return _Cursor(self._transform.start(outcome), carry, jax.random.key_data(key))

    def _draw_keys(self, key: Array) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.wrap_key_data(key), self._agent.plan.rollout_length + 1)
        return jax.random.key_data(keys[0]), jax.random.key_data(keys[1:])

    def _decide(
        self, orders: _Orders, position: Position, carry: PyTree, key: Array
    ) -> tuple[Array, PyTree, tuple[Array, PyTree]]:
        (policy, warming_up), key = orders, jax.random.wrap_key_data(key)
        action, carry, extras = self._agent.act(policy, carry, position.step, key, explore=True)
        if self._agent.plan.replay:
            space = self.pool.actions.space
            action = sometimes_random(action, space, warming_up, jax.random.fold_in(key, _WARM_UP))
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

"""`update`: an agent learns from a rollout, or from the replay that it joins. All here is pure."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core import Agent, Array, Metrics, PyTree, State, Trajectory
from jaxrl.data.buffer import Cursor, ReplayState
from jaxrl.data.device import DeviceReplay
from jaxrl.ops.loops import scan_while_due, where
from jaxrl.training.checks import Summary, first_fault, summarise
from jaxrl.training.rollout import ActorState


class TrainState(NamedTuple):
    """All of a run that lives on the device. With several seeds, their axis comes first."""

    agent: State
    key: Array  # for learning. Raw, like the actor's
    replay: ReplayState | None = None  # None without replay, or if the host has it
    actor: ActorState | None = None  # None unless the rollout is in the update's program


class Learning(NamedTuple):
    """All that stays the same from one update to the next."""

    agent: Agent
    replay: DeviceReplay | None = None
    scan_length: int = 1  # gradient steps on replay
    checked_spaces: PyTree = None  # of the observations, if they may be out of range


class Schedule(NamedTuple):
    """An iteration's inputs from the host, which counts steps past 32 bits."""

    progress: Any
    gradient_steps: Any = None  # that are due after the rollout, with replay
    cursor: Cursor | None = None


def update(
    learning: Learning, state: TrainState, trajectory: Trajectory, reset: Any, schedule: Schedule
) -> tuple[TrainState, Summary]:
    """Makes the updates that follow one rollout. Only replay needs its `reset` flags."""
    key, learn_key = jax.random.split(jax.random.wrap_key_data(state.key))
    state, stacks_intact = state._replace(key=jax.random.key_data(key)), True
    if buffer := learning.replay:
        assert state.replay and schedule.cursor
        stacks_intact = buffer.can_rebuild(trajectory, reset)
        replay = buffer.add(state.replay, schedule.cursor, trajectory, reset)
        agent, replay, metrics = _learn_from_replay(
            learning, state.agent, replay, schedule, learn_key
        )
        state = state._replace(agent=agent, replay=replay)
        watched = agent, replay.highest
    else:
        agent, metrics, _ = learning.agent.learn(
            state.agent, trajectory, schedule.progress, learn_key
        )
        state, watched = state._replace(agent=agent), (agent, None)
    fault = first_fault(trajectory, jnp, learning.checked_spaces)
    return state, summarise(metrics, watched, fault, stacks_intact)


def _learn_from_replay(
    learning: Learning, agent: State, replay: ReplayState, schedule: Schedule, key: Array
) -> tuple[State, ReplayState, Metrics]:
    """Makes the gradient steps that are due, in scans of fixed length. Surplus steps are void."""
    buffer, length, (progress, count, cursor) = learning.replay, learning.scan_length, schedule
    assert buffer and cursor
    size, prioritised = buffer.config.batch_size, buffer.config.prioritised

    @partial(jax.jit, inline=True)  # so that it is traced once
    def gradient_step(due: Any, carry: PyTree, inputs: PyTree) -> tuple[PyTree, Metrics]:
        (before, replay), (key, sample) = carry, inputs
        if prioritised:  # by the errors of the step before
            key, sample_key = jax.random.split(key)
            sample = buffer.sample(replay, cursor, (1, size), sample_key, progress)
            sample = jax.tree.map(lambda x: x[0], sample)
        batch = buffer.gather(replay, sample)
        agent, metrics, errors = learning.agent.learn(before, batch, progress, key)
        if prioritised and errors is not None:
            replay = buffer.reprioritise(replay, cursor, sample, errors, due)
        return (where(due, agent, before), replay), _zero_unless(due, metrics)

    def scan(index: Any, carry: PyTree) -> tuple[PyTree, Metrics]:
        keys = jax.random.split(jax.random.fold_in(key, index), length + 1)
        due, samples = jnp.minimum(count - index * length, length), None
        if not prioritised:
            samples = buffer.sample(carry[1], cursor, (length, size), keys[0], progress)
        carry, metrics = scan_while_due(due, gradient_step, carry, (keys[1:], samples))
        return carry, jax.tree.map(jnp.sum, metrics)

    def add_scan(index: Array, carry: PyTree) -> PyTree:
        state, metrics = scan(index, carry[0])
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(scan, 0, (agent, replay))[1])
    scans = (count + length - 1) // length
    (agent, replay), sums = jax.lax.fori_loop(0, scans, add_scan, ((agent, replay), zeros))
    return agent, replay, jax.tree.map(lambda x: x / jnp.maximum(count, 1), sums)


def update_on_batches(
    agent: Agent, state: TrainState, batches: Trajectory, schedule: Schedule
) -> tuple[TrainState, Summary, Array | None]:
    """Learns from the first `gradient_steps` batches that the host sent, and gives errors."""

    def gradient_step(due: Any, before: State, inputs: PyTree) -> tuple[State, PyTree]:
        after, *results = agent.learn(before, inputs[0], schedule.progress, inputs[1])
        return where(due, after, before), _zero_unless(due, results)

    keys = jax.random.split(jax.random.wrap_key_data(state.key), len(batches.weight) + 1)
    count = schedule.gradient_steps
    learned, (metrics, errors) = scan_while_due(
        count, gradient_step, state.agent, (batches, keys[1:])
    )
    metrics = jax.tree.map(lambda x: jnp.sum(x) / count, metrics)
    state = state._replace(agent=learned, key=jax.random.key_data(keys[0]))
    return state, summarise(metrics, (learned, errors)), errors


def _zero_unless(due: Any, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(due, x, 0.0), tree)

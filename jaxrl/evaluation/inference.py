"""A policy as one pure function of arrays: (observations, memory) -> (actions, memory, extras).

It holds the transforms, the agent and the scaling of actions. Scores, the viewer, `jaxrl.load` and
exported files all call it. Each row is one episode, independent of the others.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, Player, PyTree, TimeStep
from jaxrl.envs.make import make_pool
from jaxrl.envs.registry import is_atari
from jaxrl.envs.spaces import Actions
from jaxrl.envs.task import Task
from jaxrl.envs.transforms import Transform
from jaxrl.ops.loops import update_if
from jaxrl.spaces import placeholders, sometimes_random

ActionChoice: TypeAlias = Literal["auto", "deterministic", "sampled"]

# The first columns of the memory, which is uint32. A row of zeros starts an episode.
KEY, STATUS, REWARD, HEADER = slice(0, 2), 2, 3, 4
NEW_EPISODE, PLAYING, NEW_LIFE = 0, 1, 2


@dataclass(frozen=True)
class InferencePolicy:
    """A policy ready to run: a pure function, its weights, and the task that it was trained on."""

    task: Task
    step: int
    actions: str  # deterministic, sampled or epsilon-greedy
    observations: PyTree  # the spaces, before any transform
    memory_size: int
    function: Callable[[PyTree, PyTree, Any], tuple[Array, Array, dict[str, Array]]]
    policy: PyTree  # the function's first argument


def make_inference_policy(
    config: Task, agent: Player, policy: PyTree, step: int, actions: ActionChoice
) -> InferencePolicy:
    """Joins the task's transforms, the agent's `act` and action scaling in one jitted function."""
    task = Task(**{field.name: getattr(config, field.name) for field in fields(Task)})
    epsilon = agent.plan.evaluation_epsilon if actions == "auto" else None
    # On Atari, a fixed policy can loop forever.
    explore = is_atari(task.env) and epsilon is None if actions == "auto" else actions == "sampled"
    with closing(make_pool(task, [0])) as pool:
        spaces = pool.observations.space
        single = _SingleEnvPolicy(
            agent, Transform.for_training(task), pool.actions, explore, epsilon or 0.0
        )
    blank = jax.eval_shape(single.start, policy, placeholders(spaces), np.zeros(2, np.uint32))

    def function(policy: PyTree, obs: PyTree, memory: Array) -> PyTree:
        def started(obs: PyTree, row: Array) -> Array:
            fresh = _pack(single.start(policy, obs, row[KEY]), NEW_EPISODE)
            return jnp.where(row[STATUS] == NEW_EPISODE, fresh, row)

        def play(obs: PyTree, row: Array) -> PyTree:
            reward = jax.lax.bitcast_convert_type(row[REWARD], jnp.float32)
            action, state, extras = single.act(
                policy, obs, _unpack(row, blank), row[STATUS], reward
            )
            return action, _pack(state, PLAYING), extras

        starting = jnp.any(memory[:, STATUS] == NEW_EPISODE)
        memory = update_if(starting, lambda rows: jax.vmap(started)(obs, rows), memory)
        return jax.vmap(play)(obs, memory)

    size = jax.eval_shape(lambda state: _pack(state, NEW_EPISODE), blank).size
    name = "sampled" if explore else "epsilon-greedy" if epsilon else "deterministic"
    return InferencePolicy(task, step, name, spaces, size, jax.jit(function), policy)


class _State(NamedTuple):
    key: Array  # raw
    stack: PyTree  # the last observation, if frames are stacked
    carry: PyTree


@dataclass(frozen=True)
class _SingleEnvPolicy:
    """Runs the policy for one environment, which the agent sees as a batch of one."""

    agent: Player
    transform: Transform
    actions: Actions
    explore: bool
    epsilon: float  # the share of uniformly random actions

    def start(self, policy: PyTree, obs: PyTree, key: Array) -> _State:
        carry_key, key = jax.random.split(jax.random.wrap_key_data(key))
        carry = self.agent.init_carry(policy, jnp.zeros(1, jnp.int32), carry_key)
        seen = self.transform.first_observation(jax.tree.map(lambda x: x[None], obs))
        return self._state(key, seen, carry)

    def act(
        self, policy: PyTree, obs: PyTree, state: _State, status: Array, reward: Array
    ) -> PyTree:
        obs, status, reward = jax.tree.map(lambda x: x[None], (obs, status, reward))
        new_episode, no = status == NEW_EPISODE, jnp.zeros(1, bool)
        seen = self.transform.next_observation(state.stack, obs, new_episode)
        step = TimeStep(seen, self.transform.reward(reward, new_episode), status != PLAYING, no, no)
        key, act_key = jax.random.split(jax.random.wrap_key_data(state.key))
        action, carry, extras = self.agent.act(
            policy, state.carry, step, act_key, explore=self.explore
        )
        if self.epsilon:
            key, random_key = jax.random.split(key)
            action = sometimes_random(action, self.actions.space, self.epsilon, random_key)
        legal = self.actions.legalise(action)
        if jnp.issubdtype(legal.dtype, jnp.floating):  # NaN is a fault to report, not to hide
            legal = jnp.where(jnp.isfinite(action).all(), legal, jnp.nan)
        return legal[0], self._state(key, seen, carry), _named(extras)

    def _state(self, key: Array, seen: PyTree, carry: PyTree) -> _State:
        stack = seen if self.transform.config.frame_stack > 1 else None
        return _State(jax.random.key_data(key), stack, carry)


def _named(extras: PyTree) -> dict[str, Array]:
    """Returns the extras that have a field name or a key, apart from the network's memory."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(extras):
        names = [jax.tree_util.keystr((part,), simple=True) for part in path]
        if names and not names[-1].isdecimal() and "memory" not in names:
            named[names[-1]] = leaf[0]
    return named


def _pack(state: _State, status: int) -> Array:
    def words(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(x).ravel()
        x = x if x.dtype.itemsize == 4 else x.astype(jnp.float32)
        return jax.lax.bitcast_convert_type(x, jnp.uint32).ravel()

    header = jnp.array([status, 0], jnp.uint32)
    return jnp.concatenate([state.key, header, *map(words, jax.tree.leaves(state[1:]))])


def _unpack(row: Array, blank: _State) -> _State:
    rest = row[HEADER:]

    def take(like: Any) -> Array:
        nonlocal rest
        is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
        words, rest = jnp.split(rest, [like.size * (2 if is_key else 1)])
        if is_key:
            return jax.random.wrap_key_data(words.reshape(*like.shape, 2))
        stored = like.dtype if like.dtype.itemsize == 4 else jnp.float32
        return jax.lax.bitcast_convert_type(words, stored).astype(like.dtype).reshape(like.shape)

    return _State(row[KEY], *jax.tree.map(take, blank[1:]))

"""A policy for one environment as a pure function, with its memory and its key as arguments."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.core import Array, PyTree
from jaxrl.evaluation.inference import NEW_EPISODE, PLAYING, Recall, SingleEnvPolicy


class Memory(NamedTuple):
    """One environment's stacked frames and carry. Zeros start an episode."""

    is_playing: Array
    stack: PyTree
    carry: PyTree


def blank_memory(single: SingleEnvPolicy, policy: PyTree) -> Memory:
    """The memory before an episode."""
    return Memory(jnp.array(False), *jax.tree.map(jnp.zeros_like, single.blank(policy)[1:]))


def play(
    single: SingleEnvPolicy, policy: PyTree, memory: Memory, key: Array | None, seen: PyTree
) -> tuple[Array, Memory]:
    """Returns the legal action and the next memory. `seen` is (obs, first, reward, mask).

    Without a key, an epsilon-greedy policy is greedy.
    """
    obs, first, reward, mask = seen
    if key is None:
        single, key = replace(single, epsilon=0.0), jax.random.key(0)
    first, fresh = first | ~memory.is_playing, single.start(policy, obs, jax.random.key_data(key))
    recall = optax.tree.where(first, fresh, Recall(fresh.key, memory.stack, memory.carry))
    step = single.step(recall, obs, jnp.where(first, NEW_EPISODE, PLAYING), reward, mask)
    action, recall, _ = single.act(policy, recall, step)
    return action, Memory(jnp.array(True), recall.stack, recall.carry)


def needs(single: SingleEnvPolicy, policy: PyTree) -> tuple[bool, bool]:
    """Whether the actions depend on the memory, and whether on the key. Epsilon does not count."""
    mask = single.actions.mask and jnp.ones(single.actions.mask.shape, bool)
    seen = jax.tree.map(jnp.zeros_like, single.shapes), False, 0.0, mask

    def action(key: Array, stack: Any, carry: Any) -> Array:
        memory = Memory(jnp.array(True), stack, carry)
        return play(replace(single, epsilon=0.0), policy, memory, key, seen)[0]

    traced = jax.make_jaxpr(action)(jax.random.key(0), *single.blank(policy)[1:])
    _, (key, *memory) = dce_jaxpr(traced.jaxpr, True)
    return any(memory), key

"""Replay in a device's memory, as pure functions for use inside a compiled update."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array
from jaxrl.data.buffer import Cursor, ReplayBuffer, ReplayState
from jaxrl.data.sum_tree import WideSumTree


class DeviceReplay(ReplayBuffer):
    """A buffer that gradient steps sample from without the host."""

    xp = jnp

    def cursor(self, newest: int, continues: bool, rollout_length: int) -> Cursor:
        """The same places, with whole laps of the buffer left out so that rows fit in 32 bits."""
        head, flag, first, stop = super().cursor(newest, continues, rollout_length)
        laps = first // self.length * self.length
        return Cursor(np.int32(head - laps), flag, np.int32(first - laps), np.int32(stop - laps))

    def _put(self, column: Array, places: Array, values: Array) -> Array:
        slots = jnp.asarray(column).at[places]
        return slots.set(values.astype(column.dtype), mode="promise_in_bounds", unique_indices=True)

    def _repeat_one_frame(self, stacks: Array, where: Array) -> Array:
        return (stacks == stacks[:, :, -1:]).all(axis=(2, 3)).all(where=where)

    def _priorities(self, weights: np.ndarray, highest: float) -> tuple[WideSumTree, Any]:
        return WideSumTree.of(weights), np.float32(highest)

    def _split(self, random: Array) -> Array:
        return jax.random.split(random)

    def _fractions(self, shape: tuple[int, ...], random: Array) -> Array:
        return jax.random.uniform(random, shape)

    def _sample_uniformly(
        self, state: ReplayState, cursor: Cursor, shape: tuple[int, int], random: Array
    ) -> tuple[Array, Array]:
        def redraw(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            key, slots, missing = carry
            key, own = jax.random.split(key)
            drawn = jax.random.randint(own, shape, 0, (cursor.stop - cursor.first) * self.num_envs)
            slots = jnp.where(missing, drawn, slots)
            return key, slots, ~self.is_transition(state, *located(slots))

        def located(slots: Array) -> tuple[Array, Array]:
            return cursor.first + slots // self.num_envs, slots % self.num_envs

        start = random, jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool)
        return located(jax.lax.while_loop(lambda carry: carry[2].any(), redraw, start)[1])

"""A random order, which is the same on every device."""

import math

import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.ops import switch


def permutation(key: Array, size: int) -> Array:
    """The result of `jax.random.permutation`. A CPU sorts one array much faster than two."""
    if not switch.on_cpu():
        return jax.random.permutation(key, size)
    order = jnp.arange(size)
    for _ in range(math.ceil(3 * math.log2(size) / 32)):  # until ties are unlikely to last
        key, round_key = jax.random.split(key)
        ranks = jax.random.bits(round_key, (size,), jnp.uint32)
        with jax.enable_x64(True):
            packed = ranks.astype(jnp.uint64) << 32 | jnp.arange(size, dtype=jnp.uint64)
            places = jnp.sort(packed, stable=False).astype(jnp.uint32)
        order = order[places]
    return order

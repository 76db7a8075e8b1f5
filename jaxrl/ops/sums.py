"""Sums over the rows of a batch."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.ops import switch
from jaxrl.ops.sharding import batch_devices

WIDE = 4096  # elements in a row, such as an image's


def sum_rows(term: Callable[[Array], Array], x: Array, mask: Array) -> Array:
    """The sum of term(row) over the rows of x where `mask` holds.

    XLA on a CPU would store all the terms first, which for images takes longer than learning.
    """

    def counted(row: Array, counts: Array) -> Array:
        return jnp.where(counts, term(row), 0.0)

    if switch.on_cpu() and batch_devices() == 1 and math.prod(x.shape[1:]) >= WIDE:
        zeros = jnp.zeros(x.shape[1:])
        return jax.lax.scan(lambda total, pair: (total + counted(*pair), None), zeros, (x, mask))[0]
    return jnp.sum(jax.vmap(counted)(x, mask), axis=0)

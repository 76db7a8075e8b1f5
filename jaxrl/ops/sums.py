"""Sums over the rows of a batch, and into the bins of a histogram."""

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


def linear_histogram(position: Array, weight: Array) -> Array:
    """Shares each of K weights between the two of K bins that its position lies between.

    Positions are in [0, K - 1]. A CPU adds at the indices. An accelerator compares every position
    with every bin, which is as fast there, and needs no atomic sums.
    """
    bins = jnp.arange(len(weight))
    if not switch.on_cpu():
        shares = jnp.maximum(1 - jnp.abs(position[None] - bins[:, None]), 0)
        return jnp.sum(shares * weight[None], axis=1)
    below = jnp.minimum(position.astype(jnp.int32), len(bins) - 2)
    upper = weight * (position - below)
    return jnp.zeros_like(weight).at[below].add(weight - upper).at[below + 1].add(upper)

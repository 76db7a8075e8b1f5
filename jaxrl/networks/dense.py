"""Dense layers.

A CPU product copies its right side first, which for a large kernel and a few rows costs more than
the arithmetic. Such products are rearranged, and barriers stop XLA from undoing that.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Array, barrier, batch_devices, on_cpu

LARGE_KERNEL = 2**19  # elements; such a kernel does not fit in a core's own cache
TINY_BATCH, SMALL_BATCH = 16, 64  # rows
STRIP = 64  # rows of a kernel


def dense(features: int, gain: float, dtype: str = "float32", name: str | None = None) -> nn.Dense:
    initialiser = nn.initializers.orthogonal(gain)
    return nn.Dense(features, kernel_init=initialiser, dtype=dtype, dot_general=_dot, name=name)


def _dot(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    if not on_cpu() or batch_devices() > 1 or kernel.size < LARGE_KERNEL or len(x) > SMALL_BATCH:
        return jax.lax.dot_general(x, kernel, *args, **kwargs)
    if len(x) == 1 and len(kernel) % STRIP == 0:  # under vmap, as in evaluation, a few rows
        return _strip_by_strip(x, kernel)
    if 1 < len(x) <= TINY_BATCH:
        # A rollout transposes the kernel once, outside its loop.
        return barrier(barrier(kernel.T) @ x.T).T
    return _few_rows_dot(x, kernel)


def _strip_by_strip(x: Array, kernel: Array) -> Array:
    """Each strip's copy stays in cache."""
    strips = x.reshape(-1, 1, STRIP), kernel.reshape(-1, STRIP, kernel.shape[1])
    zeros = jnp.zeros((1, kernel.shape[1]), kernel.dtype)
    return jax.lax.scan(lambda total, pair: (total + pair[0] @ pair[1], None), zeros, strips)[0]


def _forward(x: Array, kernel: Array) -> Array:
    return jnp.einsum("ib,io->bo", barrier(x.T), kernel)


def _backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    return barrier(kernel @ barrier(dy.T)).T, barrier(x.T) @ dy


_few_rows_dot = jax.custom_vjp(_forward)
_few_rows_dot.defvjp(lambda x, kernel: (_forward(x, kernel), (x, kernel)), _backward)

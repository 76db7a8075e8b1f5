"""Dense layers."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxrl.core import Array, on_cpu

LARGE_KERNEL = 2**19  # elements; such a kernel does not fit in a core's own cache
SMALL_BATCH = 16  # rows


def dense(features: int, gain: float, dtype: str = "float32", name: str | None = None) -> nn.Dense:
    initialiser = nn.initializers.orthogonal(gain)
    return nn.Dense(features, kernel_init=initialiser, dtype=dtype, dot_general=_dot, name=name)


def _dot(x: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
    if on_cpu() and kernel.size >= LARGE_KERNEL and len(x) <= SMALL_BATCH:
        # A CPU product copies its right side first, which for a few rows costs more than the
        # arithmetic. A rollout transposes the kernel once; the barriers stop XLA undoing it.
        barrier: Callable[[Array], Array] = jax.lax.optimization_barrier
        return barrier(barrier(kernel.T) @ x.T).T
    return jax.lax.dot_general(x, kernel, *args, **kwargs)

"""Max-pooling, also where XLA's own is slow or not repeatable."""

import itertools

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.ops import switch


def max_pool(x: Array, size: int, stride: int) -> Array:
    """The maximum of each window of x [B, H, W, C], padded to keep ceil(H / stride) rows."""
    if not (switch.on_cpu() or switch.on_repeatable_gpu()):
        return nn.max_pool(x, (size, size), (stride, stride), "SAME")
    # That one's gradient has no repeatable form, and takes a CPU nine times as long as this one's.
    spans = [(n - 1) // stride * stride + 1 for n in x.shape[1:3]]
    extra = [max(span + size - 1 - n, 0) for span, n in zip(spans, x.shape[1:3], strict=True)]
    x = jnp.pad(
        x, [(0, 0), *((n // 2, n - n // 2) for n in extra), (0, 0)], constant_values=-jnp.inf
    )
    best, *others = (
        x[:, top : top + spans[0] : stride, left : left + spans[1] : stride]
        for top, left in itertools.product(range(size), repeat=2)
    )
    for other in others:
        best = jnp.where(other > best, other, best)  # of equals, the first gets the gradient
    return best

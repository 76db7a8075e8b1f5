"""A dense layer and a convolution, each with its bias and activation, on any device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.ops import kernel as native
from jaxrl.ops import switch, xla_convolution
from jaxrl.ops.sharding import on_own_rows

TINY = 64  # weights
ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
}


def dense(x: Array, kernel: Array, bias: Array, activation: str | None = None) -> Array:
    """activation(x kernel + bias), for x [B, inputs] and a kernel [inputs, F]."""
    # XLA fuses a tiny layer, or a critic's single output, with its neighbours, which is faster.
    if kernel.shape[1] > 1 and kernel.size >= TINY and _suits_kernel(x, kernel):
        return convolution(x[:, None, None], kernel[None, None], bias, 1, activation)[:, 0, 0]
    return ACTIVATIONS[activation](x @ kernel + bias[None])


def convolution(
    x: Array,
    kernel: Array,
    bias: Array,
    stride: int,
    activation: str | None = None,
    planar: bool = False,
) -> Array:
    """The same for x [B, H, W, C] and a kernel [K, K, C, F], without padding.

    `planar` is a hint that x was [B, C, H, W] a moment ago, and is cheaper to read that way.
    """
    if _suits_kernel(x, kernel):
        layer = partial(native.layer, stride=stride, activation=activation, planar=planar)
        return on_own_rows(layer, x, kernel, bias)
    convolve = xla_convolution.on_cpu if switch.on_cpu() else xla_convolution.plain
    return ACTIVATIONS[activation](convolve(x, kernel, stride) + bias[None, None, None])


def _suits_kernel(x: Array, kernel: Array) -> bool:
    return x.dtype == kernel.dtype == jnp.float32 and switch.uses_kernel() and x.size > 0

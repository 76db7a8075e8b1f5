"""A dense layer and a convolution, each with its bias and activation, on any device.

With a `dtype` of bfloat16, both factors of each product are rounded to it, in the gradients too,
and the sums are float32. An accelerator also keeps the results in bfloat16, which saves it memory
traffic. A CPU keeps float32, since XLA is slow at any other type there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.ops import kernel as native
from jaxrl.ops import switch, xla_convolution
from jaxrl.ops.sharding import on_own_rows

TINY, LARGE = 64, 2**15  # weights
ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
}

# By a kernel's `id`, and whether it is rounded.
_packed: ContextVar[dict[tuple[int, bool], Array] | None] = ContextVar("packed", default=None)


def dense(
    x: Array, kernel: Array, bias: Array, activation: str | None = None, dtype: Any = jnp.float32
) -> Array:
    """activation(x kernel + bias), for x [B, inputs] and a kernel [inputs, F]."""
    x = x.astype(stored_as(dtype))
    # XLA fuses a tiny layer, or a critic's single output, with its neighbours, which is faster.
    if kernel.shape[1] > 1 and kernel.size >= TINY and _suits_kernel(x, kernel):
        return _on_kernel(x[:, None, None], kernel, bias, 1, activation, False, dtype)[:, 0, 0]
    y = multiply(jnp.matmul, x, kernel, dtype)
    return ACTIVATIONS[activation](y + bias.astype(y.dtype)[None])


def convolution(
    x: Array,
    kernel: Array,
    bias: Array,
    stride: int,
    activation: str | None = None,
    planar: bool = False,
    dtype: Any = jnp.float32,
) -> Array:
    """The same for x [B, H, W, C] and a kernel [K, K, C, F], without padding.

    `planar` is a hint that x was [B, C, H, W] a moment ago, and is cheaper to read that way.
    """
    if _suits_kernel(x := x.astype(stored_as(dtype)), kernel):
        return _on_kernel(x, kernel, bias, stride, activation, planar, dtype)
    convolve = xla_convolution.on_cpu if switch.on_cpu() else xla_convolution.plain
    y = multiply(lambda x, kernel: convolve(x, kernel, stride), x, kernel, dtype)
    return ACTIVATIONS[activation](y + bias.astype(y.dtype)[None, None, None])


def multiply(product: Callable[[Array, Array], Array], x: Array, w: Array, dtype: Any) -> Array:
    """Any bilinear `product` by XLA, at the precision of `dtype`."""
    stored = stored_as(dtype)
    x, w = x.astype(stored), w.astype(stored)
    if stored == jnp.dtype(dtype):
        return product(x, w)
    rounded = partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    y = product(_with_slope_of(x, rounded(x)), _with_slope_of(w, rounded(w)))
    return _with_slope_of(rounded(y), y)  # which rounds the gradient, and not the result


def stored_as(dtype: Any) -> Any:
    """The type of the results of layers with this `dtype`."""
    return jnp.dtype(jnp.float32 if switch.on_cpu() and jnp.dtype(dtype) == jnp.bfloat16 else dtype)


@contextmanager
def packed(weights: PyTree) -> Iterator[None]:
    """Arranges the large kernels among `weights` for the CPU once, for a loop traced within it."""
    large = [x for x in jax.tree.leaves(weights) if jnp.ndim(x) in (2, 4) and jnp.size(x) >= LARGE]
    token = _packed.set(
        {  # XLA drops those that no layer uses
            (id(x), pairs): native.pack(_as_window(jax.lax.stop_gradient(x)), pairs)
            for x in large
            for pairs in (False, True)
            if _suits_kernel(x, x)
        }
    )
    try:
        yield
    finally:
        _packed.reset(token)


def _on_kernel(
    x: Array,
    kernel: Array,
    bias: Array,
    stride: int,
    activation: str | None,
    planar: bool,
    dtype: Any,
) -> Array:
    pairs = jnp.dtype(dtype) == jnp.bfloat16
    ready = None if planar else (_packed.get() or {}).get((id(kernel), pairs))
    layer = partial(native.layer, stride=stride, activation=activation, planar=planar, pairs=pairs)
    return on_own_rows(layer, x, _as_window(kernel), bias, *([] if ready is None else [ready]))


def _as_window(kernel: Array) -> Array:
    return kernel if kernel.ndim == 4 else kernel[None, None]


def _with_slope_of(differentiated: Array, value: Array) -> Array:
    """`value`, with the derivatives of the other."""
    return jax.lax.stop_gradient(value) + (differentiated - jax.lax.stop_gradient(differentiated))


def _suits_kernel(x: Array, kernel: Array) -> bool:
    return x.dtype == kernel.dtype == jnp.float32 and switch.uses_kernel() and x.size > 0

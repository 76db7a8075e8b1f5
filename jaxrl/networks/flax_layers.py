"""Gives the Flax layers in a user's module the precision and the speed of the built-in ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.ops import layers, switch

_CHANNELS_LAST = (0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)


def computing_in(dtype: Any) -> AbstractContextManager[None]:
    """Within it, `nn.Dense`, `nn.DenseGeneral` and `nn.Conv` multiply in `dtype`.

    Their results stay float32. A layer that sets its own type, precision or product is left alone.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if isinstance(layer, nn.Dense | nn.DenseGeneral | nn.Conv):
            is_conv = isinstance(layer, nn.Conv)
            name = "conv_general_dilated" if is_conv else "dot_general"
            own: Any = _convolve if is_conv else _dot
            chosen = (getattr(layer, x) for x in ("dtype", "precision", name, f"{name}_cls"))
            if all(x is None for x in chosen) and layer.param_dtype == jnp.float32:
                object.__setattr__(layer, name, partial(own, dtype))  # modules are frozen
        return call(*args, **kwargs)

    return nn.intercept_methods(intercept)


def _dot(dtype: Any, x: Array, kernel: Array, axes: Any, **options: Any) -> Array:
    if kernel.ndim == 2 and axes == (((x.ndim - 1,), (0,)), ((), ())) and switch.uses_kernel():
        y = layers.dense(x.reshape(-1, len(kernel)), kernel, _no_bias(kernel), dtype=dtype)
        return y.reshape(*x.shape[:-1], kernel.shape[1])
    product = partial(jax.lax.dot_general, dimension_numbers=axes, **options)
    return layers.multiply(product, x, kernel, dtype).astype(x.dtype)


def _convolve(
    dtype: Any, x: Array, kernel: Array, strides: Any, padding: Any, **options: Any
) -> Array:
    dilations = *options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]
    is_square = kernel.ndim == 4 and len(kernel) == kernel.shape[1] and strides[0] == strides[1]
    is_plain = {*dilations} == {1} and options["dimension_numbers"] == _CHANNELS_LAST
    if is_square and is_plain and switch.uses_kernel():
        if isinstance(padding, str):
            padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
        padded = jax.lax.pad(x, 0.0, [(low, high, 0) for low, high in ((0, 0), *padding, (0, 0))])
        if min(padded.shape[1:3]) >= len(kernel):
            return layers.convolution(padded, kernel, _no_bias(kernel), strides[0], dtype=dtype)
    product = partial(jax.lax.conv_general_dilated, window_strides=strides, padding=padding)
    return layers.multiply(partial(product, **options), x, kernel, dtype).astype(x.dtype)


def _no_bias(kernel: Array) -> Array:
    return jnp.zeros(kernel.shape[-1])  # Flax adds its own

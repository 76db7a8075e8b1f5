"""One convolution layer with two formulations: XLA's own, and a matrix product for CPUs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Array, on_cpu


def native_convolution(x: Array, kernel: Array, stride: int) -> Array:
    """Unpadded. `x` is [B, H, W, C] and `kernel` is [K, K, C, features]."""
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def matmul_convolution(x: Array, kernel: Array, stride: int) -> Array:
    """The same result, for a stride that divides K.

    XLA's CPU convolution has a gradient that is tens of times slower inside a loop. Here the
    stride is folded into the channels, so a few shifted slices make up all the patches.
    """
    features = kernel.shape[-1]
    x = _fold_stride(x, stride)
    kernel = _fold_stride(kernel.reshape(1, *kernel.shape[:2], -1), stride)
    size = kernel.shape[1]
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    shifted = [x[:, i : i + height, j : j + width] for i in range(size) for j in range(size)]
    patches = jnp.concatenate(shifted, axis=-1)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, features)
    return product.reshape(len(x), height, width, features)


def _fold_stride(x: Array, stride: int) -> Array:
    """[B, H, W, C] -> [B, H / stride, W / stride, stride * stride * C], rounding down."""
    height, width = x.shape[1] // stride, x.shape[2] // stride
    x = x[:, : height * stride, : width * stride]
    x = x.reshape(len(x), height, stride, width, -1)
    return x.transpose(0, 1, 3, 2, 4).reshape(len(x), height, width, -1)


class Convolution(nn.Module):
    """Has the parameters of `flax.linen.Conv` on every device."""

    features: int
    size: int
    stride: int = 1
    padding: int = 0
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.orthogonal(2**0.5), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x, kernel, bias = (array.astype(self.dtype) for array in (x, kernel, bias))
        if self.padding:
            border = (self.padding, self.padding)
            x = jnp.pad(x, ((0, 0), border, border, (0, 0)))
        as_matmul = on_cpu() and self.size % self.stride == 0
        convolve = matmul_convolution if as_matmul else native_convolution
        return convolve(x, kernel, self.stride) + bias[None, None, None]

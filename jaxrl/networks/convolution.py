"""One convolution layer with two formulations: XLA's own, and a matrix product for CPUs."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxrl.core import BATCH_AXIS, Array, PyTree, batch_devices, on_cpu

PATCH_BYTES = 4_000_000  # how much to gather at a time


def native_convolution(x: Array, kernel: Array, stride: int) -> Array:
    """Unpadded. `x` is [B, H, W, C] and `kernel` is [K, K, C, features]."""
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def matmul_convolution(x: Array, kernel: Array, stride: int) -> Array:
    """The same result, for a stride that divides K.

    XLA's CPU convolution has a gradient that is tens of times slower inside a loop. Here the
    stride is folded into the channels, which leaves a few long rows to copy for each patch.
    """
    folded = _fold_stride(kernel.reshape(1, *kernel.shape[:2], -1), stride)[0]
    folded = folded.reshape(*folded.shape[:2], -1, kernel.shape[-1])
    # Fused into the transposition, the arithmetic that makes x would not be vectorised.
    x = _fold_stride(jax.lax.optimization_barrier(x), stride)
    if batch_devices() == 1 or len(x) % batch_devices():
        return _convolve(x, folded)
    rows, whole = PartitionSpec(BATCH_AXIS), PartitionSpec()  # XLA cannot split the loops itself
    each = jax.shard_map(_convolve, in_specs=(rows, whole), out_specs=rows, check_vma=False)
    return each(x, folded)


def _forward(x: Array, kernel: Array) -> Array:
    """Stride 1: each patch times the kernel."""
    size, _, _, features = kernel.shape
    matrix = kernel.reshape(-1, features)
    x = jax.lax.optimization_barrier(x)  # or XLA computes the layer before anew for each patch
    y = jax.lax.map(lambda x: _patches(x, size) @ matrix, _in_chunks(x, x, size))
    return y.reshape(len(x), x.shape[1] - size + 1, x.shape[2] - size + 1, features)


def _backward(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """Copies the patches again, which is quicker than keeping them."""
    x, kernel = inputs
    size, _, _, features = kernel.shape

    def add_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        return total + chunk[1].reshape(-1, features).T @ _patches(chunk[0], size), None

    zeros = jnp.zeros((features, kernel.size // features), kernel.dtype)
    transposed, _ = jax.lax.scan(add_chunk, zeros, _in_chunks((x, dy), x, size))
    matrix = jax.lax.optimization_barrier(kernel.reshape(-1, features).T)  # transposed just once

    def input_gradient(dy: Array) -> Array | int:
        by_offset = (dy.reshape(-1, features) @ matrix).reshape(*dy.shape[:3], size, size, -1)
        return sum(
            jnp.pad(
                by_offset[:, :, :, i, j], ((0, 0), (i, size - 1 - i), (j, size - 1 - j), (0, 0))
            )
            for i, j in np.ndindex(size, size)
        )

    dx = jax.lax.map(input_gradient, _in_chunks(dy, x, size))
    return dx.reshape(x.shape), transposed.T.reshape(kernel.shape)


_convolve = jax.custom_vjp(_forward)
_convolve.defvjp(lambda x, kernel: (_forward(x, kernel), (x, kernel)), _backward)


def _patches(x: Array, size: int) -> Array:
    """[B, H, W, C] -> a row of size * size * C values for each position of the kernel."""
    batch, height, width, channels = x.shape
    pixels = np.arange(batch * height * width, dtype=np.int32).reshape(batch, height, width)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (size, size), axis=(1, 2))
    rows = x.reshape(-1, channels).at[windows.ravel()].get(mode="promise_in_bounds")
    return rows.reshape(-1, size * size * channels)


def _in_chunks(tree: PyTree, x: Array, size: int) -> PyTree:
    """[B, ...] -> [chunks, B / chunks, ...], so that the patches of `x` stay in cache."""
    most = max(PATCH_BYTES // (x[0].nbytes * size**2), 1)
    count = max(n for n in range(1, most + 1) if len(x) % n == 0)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, count, *leaf.shape[1:]), tree)


def _pad(x: Array, border: int) -> Array:
    return jnp.pad(x, ((0, 0), (border, border), (border, border), (0, 0)))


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
        as_matmul = on_cpu() and self.size % self.stride == 0
        convolve = matmul_convolution if as_matmul else native_convolution
        return convolve(_pad(x, self.padding), kernel, self.stride) + bias[None, None, None]

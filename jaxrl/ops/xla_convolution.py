"""Convolutions by XLA: as it comes, and for a CPU that does without the kernel.

XLA's CPU convolution is fast in one layout only. Outside loops it rewrites a gradient into that
layout, but inside them it does not, and the gradient takes tens of times longer.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Array, PyTree
from jaxrl.ops.sharding import batch_devices

barrier: Callable[[PyTree], PyTree] = jax.lax.optimization_barrier
CHUNK_BYTES = 1_000_000  # of images at a time, which then stay in cache


def plain(x: Array, kernel: Array, stride: int, dilation: tuple[int, int] = (1, 1)) -> Array:
    """An unpadded convolution. `x` is [B, H, W, C] and `kernel` is [K, K, C, features]."""
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", None, dilation, layout
    )


def on_cpu(x: Array, kernel: Array, stride: int) -> Array:
    """The same result and gradients, with a backward pass in the fast layout."""
    if len(kernel) % stride:
        return plain(x, kernel, stride)
    height, width = (side - side % stride for side in x.shape[1:3])  # the rest is unread
    return _convolve(x[:, :height, :width], kernel, stride)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: Array, kernel: Array, stride: int) -> Array:
    """For a stride that divides K, H and W."""
    x, kernel = barrier((_in_chunks(x, x[0].nbytes), kernel))
    return jax.lax.collapse(jax.lax.map(lambda x: plain(x, kernel, stride), x), 0, 2)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _kernel_gradient(x: Array, dy: Array, stride: int) -> Array:
    """A convolution of x with dy, in which the batch is the channels."""
    _, height, width, channels = x.shape

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        x, dy = barrier(chunk)
        x, dy = barrier((x.reshape(len(x), -1).T, dy.transpose(1, 2, 0, 3)))
        image = x.reshape(1, height, width * channels, -1)
        part = plain(image, dy, 1, dilation=(stride, stride * channels))
        return total + barrier(part).reshape(total.shape), None

    size = height - (dy.shape[1] - 1) * stride
    zeros = jnp.zeros((size, size, channels, dy.shape[3]), x.dtype)
    return jax.lax.scan(add, zeros, _in_chunks((x, dy), x[0].nbytes // 2))[0]


_convolve.defvjp(
    lambda x, kernel, stride: (_convolve(x, kernel, stride), (x, kernel)),
    lambda stride, saved, dy: (
        _input_gradient(saved[1], dy, stride),
        _kernel_gradient(saved[0], dy, stride),
    ),
)
# TRPO's Fisher product differentiates the gradient.
_kernel_gradient.defvjp(
    lambda x, dy, stride: (_kernel_gradient(x, dy, stride), (x, dy)),
    lambda stride, saved, change: (
        _input_gradient(change, saved[1], stride),
        _convolve(saved[0], change, stride),
    ),
)


def _input_gradient(kernel: Array, dy: Array, stride: int) -> Array:
    """One product gives each output's share of its patch, in tiles of stride x stride pixels."""
    tiles, (_, height, width, features) = len(kernel) // stride, dy.shape
    by_tile = kernel.reshape(tiles, stride, tiles, -1, features).swapaxes(1, 2)
    matrix = barrier(by_tile.reshape(-1, features).T)

    def add_up(dy: Array) -> Array:
        shares = (dy.reshape(-1, features) @ matrix).reshape(*dy.shape[:3], tiles, tiles, -1)
        last = tiles - 1
        moved = [
            jnp.pad(shares[:, :, :, i, j], ((0, 0), (i, last - i), (j, last - j), (0, 0)))
            for i, j in np.ndindex(tiles, tiles)
        ]
        total = barrier(sum(moved))
        return total.reshape(*total.shape[:3], stride, -1).swapaxes(2, 3)

    sides = [(side + tiles - 1) * stride for side in (height, width)]
    chunks = _in_chunks(dy, height * width * matrix[0].nbytes)
    return jax.lax.map(add_up, chunks).reshape(len(dy), *sides, -1)


def _in_chunks(tree: PyTree, bytes_each: int) -> PyTree:
    """[B, ...] -> [chunks, B / chunks, ...]. XLA cannot split a loop among devices."""
    size = len(jax.tree.leaves(tree)[0])
    most = max(CHUNK_BYTES // bytes_each, 1) if batch_devices() == 1 else size
    rows = max(n for n in range(1, most + 1) if size % n == 0)
    return jax.tree.map(lambda x: x.reshape(-1, rows, *x.shape[1:]), tree)

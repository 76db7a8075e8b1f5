"""Dense and convolutional layers with orthogonal weights, and an activation if one follows."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.ops import layers, linalg


def _weights(
    layer: "Dense | Convolution", x: Array, *window: int, use_bias: bool = True
) -> list[Array]:
    """The kernel and the bias of a layer whose input is `x`."""
    shape = *window, x.shape[-1], layer.features
    kernel = layer.param("kernel", linalg.orthogonal, shape, layer.gain)
    bias = jnp.zeros(layer.features)
    if use_bias:
        bias = layer.param("bias", nn.initializers.zeros, bias.shape, jnp.float32)
    return [kernel, bias]


class Dense(nn.Module):
    """A dense layer, [B, inputs] -> [B, features], with the parameters of `flax.linen.Dense`."""

    features: int
    gain: float = 2**0.5
    dtype: Any = jnp.float32
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array, activation: str | None = None) -> Array:
        """Applies the layer, and then the named activation if there is one."""
        kernel, bias = _weights(self, x, use_bias=self.use_bias)
        return layers.dense(x, kernel, bias, activation, self.dtype)


class Convolution(nn.Module):
    """A 2D convolution, [B, H, W, C] -> [B, H', W', features].

    Its parameters are those of `flax.linen.Conv`.
    """

    features: int
    size: int
    stride: int = 1
    padded: bool = False  # with zeros, so that only the stride shrinks the image
    gain: float = 2**0.5
    dtype: Any = jnp.float32
    planar: bool = False  # the observations have their channels first

    @nn.compact
    def __call__(self, x: Array, activation: str | None = None) -> Array:
        """Applies the convolution, and then the named activation if there is one."""
        kernel, bias = _weights(self, x, self.size, self.size)
        if self.padded:
            edges = jax.lax.padtype_to_pads(
                x.shape[1:3], kernel.shape[:2], [self.stride] * 2, "SAME"
            )
            x = jnp.pad(x, ((0, 0), *edges, (0, 0)))
        return layers.convolution(x, kernel, bias, self.stride, activation, self.planar, self.dtype)


def hidden(module: nn.Module, x: Array) -> Array:
    """Marks `x` as a hidden layer's output, for `with_activations`, and returns it."""
    module.sow("intermediates", "hidden", x)
    return x


def with_activations(
    module: nn.Module, variables: PyTree, *inputs: Any, prefix: str = "", **options: Any
) -> tuple[Any, dict[str, Array]]:
    """Applies a module, and also returns what its layers sowed, by paths like torso/hidden/0."""
    output, sown = module.apply(variables, *inputs, mutable="intermediates", **options)
    return output, {
        prefix + jax.tree_util.keystr(path[1:], simple=True, separator="/"): x
        for path, x in jax.tree.leaves_with_path(sown)
    }

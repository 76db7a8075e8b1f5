"""Noisy dense layers, with factorised Gaussian noise (Fortunato et al. 2018, arXiv:1706.10295).

The noise is a collection of a network's variables, which `with_noise` adds. Without it, a layer
applies its mean weights.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.core import Array, PyTree
from jaxrl.ops import layers
from jaxrl.ops.fusion import computed_once


class NoisyDense(nn.Module):
    """A dense layer whose weights are mean + std * noise. It learns the means and the stds."""

    features: int
    std: float  # sigma_0: every std starts at this over the root of the number of inputs
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array, activation: str | None = None) -> Array:
        """Applies the layer (eq. 9 to 11), and then the named activation if there is one."""
        shapes, bound = ((x.shape[-1], self.features), (self.features,)), x.shape[-1] ** -0.5

        def weights(suffix: str, start: Any) -> list[Array]:
            pairs = zip(("kernel", "bias"), shapes, strict=True)
            return [self.param(name + suffix, start, shape) for name, shape in pairs]

        means = weights("", lambda key, shape: bound * jax.random.uniform(key, shape, minval=-1))
        stds = weights("_std", lambda _, shape: jnp.full(shape, bound * self.std, jnp.float32))
        y = layers.dense(x, means[0], means[1], dtype=self.dtype)
        if self.has_variable("noise", "inputs"):
            noise = optax.tree.cast(self.variables["noise"], y.dtype)
            scaled = x * noise["inputs"]
            y += layers.dense(scaled, stds[0], stds[1], dtype=self.dtype) * noise["outputs"]
        return layers.ACTIVATIONS[activation](y)


def with_noise(variables: PyTree, key: Array, rows: int = 1) -> PyTree:
    """Adds new noise for every noisy layer: one draw for a whole batch, or one for each row."""
    shapes = {
        (*path[:-1], side): jax.ShapeDtypeStruct((rows, size), jnp.float32)
        for path, std in flatten_dict(variables["params"]).items()
        if path[-1] == "kernel_std"
        for side, size in zip(("inputs", "outputs"), std.shape, strict=True)
    }
    if not shapes:
        return variables
    normal = optax.tree.random_like(key, unflatten_dict(shapes))
    noise = jax.tree.map(lambda x: jnp.sign(x) * jnp.sqrt(jnp.abs(x)), normal)
    return variables | {"noise": computed_once(noise)}

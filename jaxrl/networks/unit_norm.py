"""Batch-normalised networks whose units keep incoming weights of length 1, as XQC's do."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl.core import Array, PyTree
from jaxrl.networks.layers import Dense, hidden
from jaxrl.networks.torsos import NetworkConfig
from jaxrl.ops.layers import ACTIVATIONS, stored_as

EXPANSION = 4  # of a residual block's width


class BatchNormHead(nn.Module):
    """An actor or one critic. It uses a batch's statistics where the running ones may change."""

    config: NetworkConfig
    outputs: int
    residual: bool = False  # each hidden size is a block of two layers, as in FlashSAC

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps features [B, F] to [B, outputs]."""
        config, running = self.config, not self.is_mutable_collection("batch_stats")
        stored = stored_as(config.dtype)
        norm: Any = partial(nn.BatchNorm, running, momentum=0.99, epsilon=1e-3, dtype=stored)
        dense = partial(Dense, dtype=config.dtype, use_bias=False)

        def layer(size: int, x: Array) -> Array:
            return hidden(self, ACTIVATIONS[config.activation](norm()(dense(size)(x))))

        # The next normalisation would cancel a bias, and Adam would move it by rounding errors.
        x = norm(use_bias=self.residual)(x)
        if self.residual:
            x = dense(config.hidden_sizes[0])(x)
            for size in config.hidden_sizes:
                x += layer(size, layer(EXPANSION * size, x))
            x = nn.RMSNorm()(x)
        else:
            for size in config.hidden_sizes:
                x = layer(size, x)
        return Dense(self.outputs)(x.astype(jnp.float32))


def unit_length(params: PyTree, norms_too: bool = False) -> PyTree:
    """Scales each unit's incoming weights to length 1. Leading axes, as of an ensemble, stay apart.

    With `norms_too`, a normalisation's scales and biases together get the length that they had at
    the start: the root of their width.
    """
    flat = flatten_dict(params)

    def scaled(path: tuple[str, ...], x: Array) -> Array:
        if path[-1] == "kernel":
            return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-2, keepdims=True) + 1e-12)
        if norms_too and (*path[:-1], "scale") in flat:
            squares = sum(y**2 for other, y in flat.items() if other[:-1] == path[:-1])
            return x * jax.lax.rsqrt(jnp.mean(squares, axis=-1, keepdims=True) + 1e-12)
        return x

    return unflatten_dict({path: scaled(path, x) for path, x in flat.items()})

"""For continuous actions from replay: a shared encoder, an actor, and an ensemble of critics."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import NetworkConfig, Torso

IMAGE_FEATURES = 64


class Encoder(nn.Module):
    """Flattens vectors. Images are convolved and squeezed into a few bounded features (DrQ)."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, inputs: PyTree) -> Array:
        features = Torso(self.config.split()[0], name="torso")(inputs)
        if self.config.torso == "mlp":
            return features
        return nn.tanh(nn.LayerNorm()(Dense(IMAGE_FEATURES, 1.0)(features)))


class Head(nn.Module):
    config: NetworkConfig
    outputs: int
    gain: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        return Dense(self.outputs, self.gain)(Torso(self.config.split()[1], name="torso")(features))


class QEnsemble(nn.Module):
    """Independent critics with stacked parameters: [B, features], [B, actions] -> [critics, B]."""

    config: NetworkConfig
    size: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> Array:
        axes: dict[str, Any] = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        heads = nn.vmap(Head, **axes)
        # With one input for all, the first layer's result would have to be transposed.
        inputs = jnp.stack([jnp.hstack([features, action])] * self.size)
        return heads(self.config, 1, 1.0, name="q")(inputs)[..., 0]

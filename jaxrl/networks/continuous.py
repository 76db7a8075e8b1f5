"""Networks for off-policy continuous control: a shared encoder, an actor and critics."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import NetworkConfig, Torso

IMAGE_FEATURES = 64


class Encoder(nn.Module):
    """The observation encoder that the actor and the critics share.

    It flattens vectors. Images are convolved and projected to a few bounded features (DrQ).
    """

    config: NetworkConfig

    @nn.compact
    def __call__(self, inputs: PyTree) -> Array:
        """Maps prepared observations to features [B, F]."""
        features = Torso(self.config.split()[0], name="torso")(inputs)
        if self.config.torso == "mlp":
            return features
        return nn.tanh(nn.LayerNorm()(Dense(IMAGE_FEATURES, 1.0)(features)))


class Head(nn.Module):
    """An MLP with a linear output layer, used as an actor or as one critic."""

    config: NetworkConfig
    outputs: int
    gain: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        """Maps features [B, F] to [B, outputs]."""
        return Dense(self.outputs, self.gain)(Torso(self.config.split()[1], name="torso")(features))


class QEnsemble(nn.Module):
    """An ensemble of independent Q-functions, with stacked parameters."""

    config: NetworkConfig
    size: int

    @nn.compact
    def __call__(self, features: Array, action: Array) -> Array:
        """Maps features [B, F] and actions [B, A] to Q-values [critics, B]."""
        axes: dict[str, Any] = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        heads = nn.vmap(Head, **axes)
        # With one input for all, the first layer's result would have to be transposed.
        inputs = jnp.stack([jnp.hstack([features, action])] * self.size)
        return heads(self.config, 1, 1.0, name="q")(inputs)[..., 0]

"""Q-networks, which give a value for each discrete action."""

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.networks.layers import Dense
from jaxrl.networks.torsos import NetworkConfig, Torso


class QHead(nn.Module):
    """The dense layers of a Q-network, with a plain or a dueling output."""

    config: NetworkConfig
    num_actions: int
    dueling: bool

    @nn.compact
    def __call__(self, features: Array) -> Array:
        """Maps features [B, F] to Q-values [B, actions]."""
        features = Torso(self.config, name="torso")(features)
        # A small gain keeps the first targets free of the maximum of random values.
        q = Dense(self.num_actions, 0.1, name="q")(features)
        if self.dueling:  # Wang et al. 2016, eq. 9
            q += Dense(1, 0.1, name="value")(features) - jnp.mean(q, axis=-1, keepdims=True)
        return q


class QNetwork(nn.Module):
    """A Q-network in two parts: the convolutions under "encoder", the dense layers under "head"."""

    config: NetworkConfig
    num_actions: int
    dueling: bool = False

    def setup(self) -> None:
        """Builds the encoder and the head."""
        convolutions, dense_layers = self.config.split()
        self.encoder = Torso(convolutions)
        self.head = QHead(dense_layers, self.num_actions, self.dueling)

    def __call__(self, inputs: PyTree) -> Array:
        """Maps prepared observations to Q-values [B, actions]."""
        return self.q_values(self.features(inputs))

    def features(self, inputs: PyTree) -> Array:
        """Applies the encoder alone: prepared observations to features [B, F]."""
        return self.encoder(inputs)

    def q_values(self, features: Array) -> Array:
        """Applies the head alone: features [B, F] to Q-values [B, actions]."""
        return self.head(features)


def chosen(q: Array, action: Array) -> Array:
    """Selects the Q-value of each row's action: [B, actions] and [B] -> [B]."""
    return jnp.sum(q, axis=-1, where=nn.one_hot(action, q.shape[-1], dtype=bool))

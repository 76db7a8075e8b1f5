"""A policy head and a value head, on one torso or on two."""

import flax.linen as nn
import jax.numpy as jnp

from jaxrl.core import Array, Discrete, PyTree, Space
from jaxrl.maths.distributions import Categorical, Distribution, Gaussian
from jaxrl.networks.dense import dense
from jaxrl.networks.torsos import NetworkConfig, Torso


class ActorCritic(nn.Module):
    config: NetworkConfig
    action: Space
    shared_torso: bool
    initial_log_std: float

    @nn.compact
    def __call__(self, inputs: PyTree) -> tuple[Distribution, Array]:
        features = Torso(self.config, name="torso")(inputs)
        # A small gain starts the policy near uniform, or near the middle of the bounds.
        output = dense(self.action.size, 0.01, name="policy")(features)
        if not self.shared_torso:
            features = Torso(self.config, name="value_torso")(inputs)
        value = dense(1, 1.0, name="value")(features)[:, 0]
        if isinstance(self.action, Discrete):
            return Categorical(output), value
        initialiser = nn.initializers.constant(self.initial_log_std)
        log_std = self.param("log_std", initialiser, (self.action.size,), jnp.float32)
        return Gaussian(output, jnp.broadcast_to(log_std, output.shape)), value

"""PPO with a torso and a recurrent cell of your own: python own_network.py --env Acrobot"""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxrl
from experiments import ppo_control
from jaxrl.core import Array, PyTree
from jaxrl.networks.torsos import NetworkConfig


class Residual(nn.Module):
    """A torso: a batch of observations, as floats in an array or a dict -> features [B, width]."""

    width: int = 64
    blocks: int = 1

    @nn.compact
    def __call__(self, obs: PyTree) -> Array:
        x = jnp.hstack([entry.reshape(len(entry), -1) for entry in jax.tree.leaves(obs)])
        x = nn.Dense(self.width)(x)
        for _ in range(self.blocks):
            x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.LayerNorm()(x)


class MinGRU(nn.RNNCellBase):
    """A cell whose gate reads only its input (Feng et al. 2024, arXiv:2410.01201)."""

    size: int  # --agent.network.memory-size

    @nn.compact
    def __call__(self, state: Array, x: Array) -> tuple[Array, Array]:
        gate = nn.sigmoid(nn.Dense(self.size)(x))
        state += gate * (nn.Dense(self.size)(x) - state)
        return state, state

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        return jnp.zeros((*input_shape[:-1], self.size))


NETWORK = NetworkConfig(torso="own_network:Residual", hidden_sizes=(), memory="own_network:MinGRU")
AGENT = replace(ppo_control.DEFAULTS.agent, network=NETWORK, num_minibatches=4)
DEFAULTS = replace(ppo_control.DEFAULTS, experiment="own_network", total_steps=100_000, agent=AGENT)

if __name__ == "__main__":
    jaxrl.run_experiment(DEFAULTS)

# waves.py
import flax.linen as nn
import jax.numpy as jnp


class Waves(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return jnp.hstack([obs, jnp.sin(nn.Dense(32)(obs))])

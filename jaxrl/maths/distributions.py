"""Action distributions. The last axis is the event; all others are batch axes."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.ops.fusion import computed_once


class Categorical(NamedTuple):
    """A distribution over discrete actions, with probabilities softmax(logits)."""

    logits: Array

    def sample(self, key: Array) -> Array:
        """Samples an action."""
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Array:
        """The most probable action."""
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: Array) -> Array:
        """The log-probability of `action`."""
        chosen = jax.nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return jnp.sum(jax.nn.log_softmax(self.logits), axis=-1, where=chosen)

    def entropy(self) -> Array:
        """The entropy in nats: -sum p log p."""
        log_probs = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)

    def kl(self, other: Any) -> Array:
        """The divergence KL(self || other), where `other` is also a `Categorical`."""
        log_p, log_q = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)


class Gaussian(NamedTuple):
    """A Gaussian with a diagonal covariance. Both fields have the same shape."""

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """Samples an action by reparameterisation: mean + std * noise."""
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        """The most probable action, which is the mean."""
        return self.mean

    def log_prob(self, action: Array) -> Array:
        """The log-density of `action`, summed over its dimensions."""
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return jnp.sum(-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self) -> Array:
        """The differential entropy in nats: the sum of log std + log(2 pi e) / 2."""
        return jnp.sum(self.log_std + 0.5 * math.log(2 * math.pi * math.e), axis=-1)

    def kl(self, other: Any) -> Array:
        """The divergence KL(self || other), where `other` is also a `Gaussian`."""
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return jnp.sum(0.5 * (jnp.expm1(2 * log_ratio) + z**2) - log_ratio, axis=-1)


class SquashedGaussian(NamedTuple):
    """The distribution of tanh(x), where x is a diagonal Gaussian."""

    mean: Array
    log_std: Array

    def sample_with_log_prob(self, key: Array) -> tuple[Array, Array]:
        """Samples an action, and returns it with its log-density.

        Both are differentiable in `mean` and `log_std` (Haarnoja et al. 2018, appendix C).
        """
        noise = computed_once(jax.random.normal(key, self.mean.shape))
        x = self.mean + jnp.exp(self.log_std) * noise
        log_slope = 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))  # log(1 - tanh(x)^2), stably
        log_density = -0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi)
        return jnp.tanh(x), jnp.sum(log_density - log_slope, axis=-1)

    def mode(self) -> Array:
        """The deterministic action tanh(mean), which need not be the peak of the density."""
        return jnp.tanh(self.mean)


Distribution: TypeAlias = Categorical | Gaussian

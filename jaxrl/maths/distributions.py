"""Action distributions. The last axis is the event; all others are batch axes."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jaxrl.core import Array, Space
from jaxrl.ops.fusion import computed_once
from jaxrl.spaces.choices import by_part, masked


class Categorical(NamedTuple):
    """A distribution over discrete actions, with probabilities softmax(logits)."""

    logits: Array

    @property
    def probs(self) -> Array:
        """The probability of each action."""
        return jax.nn.softmax(self.logits)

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


class MultiCategorical(NamedTuple):
    """Independent discrete choices. `each` is [..., parts, choices], padded with illegal ones."""

    each: Categorical

    @property
    def probs(self) -> Array:
        """The probability of each part's choices."""
        return self.each.probs

    def sample(self, key: Array) -> Array:
        """Samples a choice for each part."""
        return self.each.sample(key)

    def mode(self) -> Array:
        """The most probable choices."""
        return self.each.mode()

    def log_prob(self, action: Array) -> Array:
        """The log-probability of all of `action`'s choices."""
        return self.each.log_prob(action).sum(axis=-1)

    def entropy(self) -> Array:
        """The sum of the parts' entropies."""
        return self.each.entropy().sum(axis=-1)

    def kl(self, other: Any) -> Array:
        """The sum of the parts' divergences from those of `other`."""
        return self.each.kl(other.each).sum(axis=-1)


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


class Joint(NamedTuple):
    """Discrete choices and continuous values that are independent, for a `Hybrid` space."""

    discrete: MultiCategorical
    continuous: Gaussian

    def sample(self, key: Array) -> Array:
        """Samples both kinds."""
        one, other = jax.random.split(key)
        return jnp.concatenate([self.discrete.sample(one), self.continuous.sample(other)], axis=-1)

    def mode(self) -> Array:
        """The most probable action."""
        return jnp.concatenate([self.discrete.mode(), self.continuous.mode()], axis=-1)

    def split(self, action: Array) -> tuple[Array, Array]:
        """An action's choices, as integers, and its continuous values."""
        choices, values = jnp.split(action, [self.discrete.each.logits.shape[-2]], axis=-1)
        return choices.astype(jnp.int32), values

    def log_prob(self, action: Array) -> Array:
        """The log-probability of the choices plus the log-density of the values."""
        choices, values = self.split(action)
        return self.discrete.log_prob(choices) + self.continuous.log_prob(values)

    def entropy(self) -> Array:
        """The sum of both entropies."""
        return self.discrete.entropy() + self.continuous.entropy()

    def kl(self, other: Any) -> Array:
        """The sum of both divergences from those of `other`."""
        return self.discrete.kl(other.discrete) + self.continuous.kl(other.continuous)


class SquashedGaussian(NamedTuple):
    """The distribution of tanh(x), where x is a diagonal Gaussian."""

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """Samples an action."""
        return self.sample_with_log_prob(key)[0]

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


Distribution: TypeAlias = Categorical | MultiCategorical | Gaussian | Joint


def distribution(space: Space, outputs: Array, log_std: Any, mask: Array | None) -> Distribution:
    """The policy over `space` whose logits and means are a network's outputs [..., size]."""
    logits, mean = outputs[..., : sum(space.sizes)], outputs[..., sum(space.sizes) :]
    if not space.shape:
        return Categorical(masked(logits, mask))
    gaussian = Gaussian(mean, jnp.broadcast_to(log_std, mean.shape))
    if not space.sizes:
        return gaussian
    choices = MultiCategorical(Categorical(by_part(masked(logits, mask), space.sizes)))
    return Joint(choices, gaussian) if space.continuous else choices

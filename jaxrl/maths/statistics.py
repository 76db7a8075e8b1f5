"""Masked and running statistics."""

from typing import NamedTuple, Self

import jax.numpy as jnp

from jaxrl.core import Array

EPSILON = 1e-8


def masked_mean(x: Array, mask: Array) -> Array:
    """The mean where `mask` holds, or 0 if it holds nowhere."""
    return jnp.sum(x, where=mask) / jnp.maximum(jnp.sum(mask), 1)


def masked_variance(x: Array, mask: Array) -> Array:
    return masked_mean((x - masked_mean(x, mask)) ** 2, mask)


def standardise(x: Array, mask: Array) -> Array:
    return (x - masked_mean(x, mask)) / (jnp.sqrt(masked_variance(x, mask)) + EPSILON)


class Moments(NamedTuple):
    """The mean and variance of all samples so far; 0 and 1 before the first."""

    count: Array  # type: ignore[assignment]  # a float, so that it cannot overflow
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    @property
    def std(self) -> Array:
        return jnp.sqrt(self.variance + EPSILON)

    def normalise(self, x: Array) -> Array:
        mean, scale = (jnp.broadcast_to(a, x.shape) for a in (self.mean, 1 / self.std))
        return (x - mean) * scale

    def denormalise(self, x: Array) -> Array:
        return x * self.std + self.mean

    def update(self, x: Array, mask: Array | None = None) -> "Moments":
        """Merge in `x`, whose extra leading axes are samples (Chan et al. 1979)."""
        x = x.reshape(-1, *self.mean.shape)
        mask = jnp.ones(len(x), bool) if mask is None else mask
        mask = mask.reshape(-1, *[1] * self.mean.ndim)
        added = jnp.sum(mask)
        mean = jnp.sum(x, axis=0, where=mask) / jnp.maximum(added, 1)
        variance = jnp.sum((x - mean[None]) ** 2, axis=0, where=mask) / jnp.maximum(added, 1)
        share = added / jnp.maximum(self.count + added, 1)
        shift = mean - self.mean
        return Moments(
            self.count + added,
            self.mean + share * shift,
            (1 - share) * (self.variance + share * shift**2) + share * variance,
        )

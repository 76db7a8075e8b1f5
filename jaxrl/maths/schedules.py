"""Values that change over a run."""

import jax.numpy as jnp

from jaxrl.core import Array


def linear(start: float, end: float, progress: Array) -> Array:
    """Interpolates linearly from `start` to `end` as `progress` goes from 0 to 1."""
    return start * (1 - progress) + end * progress


def exponential(start: float, end: float, progress: Array) -> Array:
    """Interpolates geometrically from `start` to `end` as `progress` goes from 0 to 1."""
    return start ** (1 - progress) * end**progress


def adapt_to_kl(rate: Array, kl: Array, target: float, initial_rate: float) -> Array:
    """Adapts a learning rate to keep the KL divergence near `target`.

    The rate is divided by 1.5 if the KL is over twice the target, and multiplied by 1.5 if it is
    under half. It stays within 1/100 to 10 times `initial_rate`.
    """
    factor = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(kl < target / 2, 1.5, 1.0))
    return jnp.clip(rate * factor, initial_rate / 100, initial_rate * 10)

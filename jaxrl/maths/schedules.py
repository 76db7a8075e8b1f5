"""Values that change over a run."""

import jax.numpy as jnp

from jaxrl.core import Array


def linear(start: float, end: float, progress: Array) -> Array:
    return start * (1 - progress) + end * progress


def exponential(start: float, end: float, progress: Array) -> Array:
    return start ** (1 - progress) * end**progress


def adapt_to_kl(rate: Array, kl: Array, target: float, initial_rate: float) -> Array:
    """Move the rate by 1.5x when the KL is off target by 2x, within 1/100 to 10x of its start."""
    factor = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(kl < target / 2, 1.5, 1.0))
    return jnp.clip(rate * factor, initial_rate / 100, initial_rate * 10)

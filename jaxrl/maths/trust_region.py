"""A step of bounded KL divergence along the natural gradient. Parameters are one flat vector."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core import Array
from jaxrl.maths.distributions import Distribution
from jaxrl.maths.statistics import masked_mean


def fisher_product(
    policy: Callable[[Array], Distribution], params: Array, mask: Array
) -> Callable[[Array], Array]:
    """Returns the Fisher-vector product v -> J' M J v (Schulman et al. 2015, appendix C.1).

    The Fisher matrix is the curvature of the mean KL divergence at `params`.
    """
    pi, pull_back = jax.vjp(policy, params)
    # The transpose of J' is J. This way also passes layers that define only a backward pass.
    _, push_forward = jax.vjp(lambda change: pull_back(change)[0], pi)
    _, curvature = jax.linearize(jax.grad(lambda new: masked_mean(pi.kl(new), mask)), pi)
    return lambda vector: pull_back(curvature(push_forward(vector)[0]))[0]


def conjugate_gradient(product: Callable[[Array], Array], b: Array, iterations: int) -> Array:
    """Solves product(x) = b approximately, by the conjugate gradient method."""

    def iterate(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction = carry
        image, size = product(direction), residual @ residual
        stride = _ratio(size, direction @ image)
        residual -= stride * image
        x += stride * direction
        return x, residual, residual + _ratio(residual @ residual, size) * direction

    return jax.lax.fori_loop(0, iterations, iterate, (jnp.zeros_like(b), b, b))[0]


def _ratio(a: Array, b: Array) -> Array:
    """Returns a / b, or 0 once the residual has vanished."""
    return jnp.where(b > 1e-30, a / b, 0.0)


def longest_step(
    product: Callable[[Array], Array], direction: Array, max_kl: Array | float
) -> Array:
    """Scales `direction` d to the edge of the trust region: sqrt(2 max_kl / d' F d) d.

    The KL divergence of that step is `max_kl` to second order.
    """
    return jnp.sqrt(_ratio(jnp.asarray(2 * max_kl), direction @ product(direction))) * direction


class Found(NamedTuple):
    """The result of a line search: the accepted step, its gain and its KL divergence."""

    step: Array
    gain: Array
    kl: Array
    fraction: Array  # of the full step; 0 if every try failed


def line_search(
    judge: Callable[[Array], tuple[Array, Array]],
    full_step: Array,
    max_kl: Array | float,
    shrink: float,
    tries: int,
) -> Found:
    """Backtracks from `full_step` to the first step with a positive gain and a KL within `max_kl`.

    `judge(step)` gives the gain and the KL. If every try fails, the step is zero.
    """

    def accepted(found: Found) -> Array:
        return (found.gain > 0) & (found.kl <= max_kl)  # false for NaN

    def attempt(carry: tuple[Array, Found]) -> tuple[Array, Found]:
        fraction = shrink ** carry[0].astype(jnp.float32)
        step = fraction * full_step
        return carry[0] + 1, Found(step, *judge(step), fraction)

    nothing = Found(jnp.zeros_like(full_step), *jnp.zeros(3))
    _, found = jax.lax.while_loop(
        lambda carry: (carry[0] < tries) & ~accepted(carry[1]), attempt, (jnp.int32(0), nothing)
    )
    return jax.tree.map(lambda x, zero: jnp.where(accepted(found), x, zero), found, nothing)

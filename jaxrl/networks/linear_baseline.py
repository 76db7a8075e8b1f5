"""Values as a least-squares fit to observations and their squares (Duan et al. 2016).

The paper's powers of the time are left out. Returns here bootstrap at a time limit, so they do not
depend on the time, and a fit that could see it would have nothing to anchor the last step's value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core import Array, PyTree
from jaxrl.maths.statistics import Moments
from jaxrl.ops import linalg

RIDGE = 1e-4  # on features of unit size; enough for a float32 solve
CLIP = 5  # standard deviations


class LinearBaseline(NamedTuple):
    """A value function that is linear in the observation and its squares.

    It scales raw inputs itself, since a running normaliser would drift from the fitted weights.
    """

    inputs: Moments
    weights: Array
    bounds: Array  # of the targets; squares extrapolate wildly

    @staticmethod
    def empty(size: int) -> "LinearBaseline":
        """Returns a baseline for `size` inputs that predicts 0."""
        return LinearBaseline(Moments.empty((size,)), jnp.zeros(2 * size + 1), jnp.zeros(2))

    @staticmethod
    def fit(inputs: PyTree, target: Array, valid: Array) -> "LinearBaseline":
        """Fits a baseline to `target` by ridge regression, on the samples where `valid` holds."""
        x, weight = _flat(inputs, target.shape), jnp.sqrt(valid / jnp.maximum(valid.sum(), 1))
        moments = Moments.empty(x.shape[-1:]).update(x, valid)
        moments = moments._replace(variance=moments.variance + 1e-8 * (1 + moments.mean**2))
        x = (_features(moments, x) * weight[..., None]).reshape(target.size, -1)
        with jax.default_matmul_precision("highest"):
            gram = x.T @ x + RIDGE * jnp.eye(x.shape[1])
            weights = linalg.solve(gram, x.T @ (target * weight).ravel())
        seen = jnp.where(valid, target, jnp.sum(target * weight**2))
        return LinearBaseline(moments, weights, jnp.array([seen.min(), seen.max()]))

    def predict(self, inputs: PyTree, shape: tuple[int, ...]) -> Array:
        """Returns values of the batch shape `shape`, clipped to the range of the fitted targets."""
        return jnp.clip(_features(self.inputs, _flat(inputs, shape)) @ self.weights, *self.bounds)


def _flat(inputs: PyTree, shape: tuple[int, ...]) -> Array:
    return jnp.concatenate([x.reshape(*shape, -1) for x in jax.tree.leaves(inputs)], axis=-1)


def _features(moments: Moments, x: Array) -> Array:
    x = jnp.clip(moments.normalise(x), -CLIP, CLIP)
    return jnp.concatenate([x, x**2, jnp.ones_like(x[..., :1])], axis=-1)
